"""The newest releases' rules for a hybrid model's recurrent states, for `worker.nixl-blocks`.

1. The slots that follow a state are scratch space for draft tokens, and are not paired. Otherwise a decode
   server may load one in place of the state. The prefill server says how many it has, in an optional field,
   and its list stays as a stock peer expects it.
2. The prefill server cuts the prompt's last token when the request arrives. Once it has looked the whole
   prompt up in the prefix cache, the cut can leave nothing to compute, and the scheduler asserts.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from kv_patches.connectors.nixl import releases
from kv_patches.connectors.nixl.protocols import NixlStep
from kv_patches.runtime import wrap
from kv_patches.scheduler.releases import expects

FIELD = "kv_patches_scratch_slots"

Finish = tuple[bool, dict[str, object] | None]
Tables = Sequence[Sequence[int]]


class HybridRequest(Protocol):
    kv_transfer_params: dict[str, object] | None


class HybridGroup(Protocol):
    kv_cache_spec: object


class HybridCache(Protocol):
    kv_cache_groups: Sequence[HybridGroup]


class HybridHalf(Protocol):
    kv_cache_config: HybridCache
    _has_mamba: bool
    _reqs_need_recv: dict[str, tuple[HybridRequest, Tables]]

    def _truncate_mamba_request_for_prefill(self, request: HybridRequest) -> None: ...


class StateSlots:
    def __init__(self, half: HybridHalf) -> None:
        from vllm.v1.kv_cache_interface import MambaSpec

        specs = [group.kv_cache_spec for group in half.kv_cache_config.kv_cache_groups]
        states = {index: spec for index, spec in enumerate(specs) if isinstance(spec, MambaSpec)}
        self._half, self._groups = half, states.keys()
        if states:
            spec = next(iter(states.values()))
            self._scratch: int = spec.num_speculative_blocks
            self._keeps_every_state = spec.mamba_cache_mode == "all"
            wrap(half, "request_finished", self._tell)
            wrap(half, "build_connector_meta", self._pair)

    def _tell(self, inner: Callable[[], Finish]) -> Finish:
        holds_blocks, hand_off = inner()
        if holds_blocks and hand_off:
            hand_off[FIELD] = self._scratch
        return holds_blocks, hand_off

    def _pair(self, inner: Callable[[], NixlStep]) -> NixlStep:
        requests = dict(self._half._reqs_need_recv)
        step = inner()
        for request_id, load in step.reqs_to_recv.items():
            theirs = (requests[request_id][0].kv_transfer_params or {}).get(FIELD)
            if not isinstance(theirs, int | float) or not 0 <= theirs < 2**16:
                continue
            if load.local_block_ids and (theirs or self._scratch):
                load.local_block_ids = self._states(load.local_block_ids, self._scratch)
                load.remote.block_ids = self._states(load.remote.block_ids, int(theirs))
        return step

    def _states(self, tables: Tables, scratch: int) -> Tables:
        def of_group(slots: Sequence[int]) -> Sequence[int]:
            states = slots[: max(1, len(slots) - scratch)]
            return states if self._keeps_every_state else states[-1:]

        return [of_group(slots) if index in self._groups else slots for index, slots in enumerate(tables)]


def _cut_on_arrival(half: HybridHalf) -> None:
    def on_new_request(inner: Callable[[HybridRequest], None], request: HybridRequest) -> None:
        inner(request)
        if isinstance(params := request.kv_transfer_params, dict) and params.get("do_remote_decode"):
            half._truncate_mamba_request_for_prefill(request)

    if half._has_mamba:
        wrap(half, "on_new_request", on_new_request)


_CUT = "_truncate_mamba_request_for_prefill"
_PAIRS_SCRATCH = releases.has("scheduler", "_has_mamba") & ~releases.has("scheduler", "_ssm_spec_blocks")
HOOKS = (
    *releases.on_each(
        "scheduler",
        StateSlots,
        "kv_cache_config",
        "request_finished(...)",
        "build_connector_meta(...)",
        "_reqs_need_recv",
        when=_PAIRS_SCRATCH,
    ),
    *(
        expects(f"vllm.v1.kv_cache_interface:MambaSpec.{name}", where=_PAIRS_SCRATCH)
        for name in ("num_speculative_blocks", "mamba_cache_mode")
    ),
    *releases.on_each(
        "scheduler",
        _cut_on_arrival,
        "on_new_request(request)",
        "_has_mamba",
        f"{_CUT}(request)",
        when=releases.has("scheduler", _CUT)
        & releases.has("scheduler", "on_new_request")
        & ~releases.base_mentions("scheduler", "on_new_request", _CUT),
    ),
)
