"""Pairs a hybrid model's recurrent states as the newest releases do, for `worker.nixl-blocks`.

The slots that follow a state are scratch space for draft tokens, and are not paired. Otherwise a decode
server may load one in place of the state. The prefill server says how many it has, in an optional field,
and its list stays as a stock peer expects it.
"""

from collections.abc import Sequence
from typing import Any

from kv_patches.connectors.nixl.protocols import NixlScheduler, NixlStep, Tables
from kv_patches.engine.added_fields import SCRATCH_SLOTS
from kv_patches.runtime import Inner
from kv_patches.transfer.handoff.gate import Finish


class StateSlots:
    def __init__(self, half: NixlScheduler, states: dict[int, Any]) -> None:
        self._half, self._groups, spec = half, states.keys(), next(iter(states.values()))
        self._scratch: int = spec.num_speculative_blocks
        self._keeps_every_state = spec.mamba_cache_mode == "all"

    def tell(self, inner: Inner[Finish]) -> Finish:
        holds_blocks, hand_off = inner()
        if holds_blocks and hand_off:
            hand_off[SCRATCH_SLOTS] = self._scratch
        return holds_blocks, hand_off

    def pair(self, inner: Inner[NixlStep]) -> NixlStep:
        requests = dict(self._half._reqs_need_recv)
        step = inner()
        for request_id, load in step.reqs_to_recv.items():
            theirs = (requests[request_id][0].kv_transfer_params or {}).get(SCRATCH_SLOTS)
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


def state_groups(kv_cache_config: Any) -> dict[int, Any]:
    """The `MambaSpec` of each cache group that has one."""
    from vllm.v1.kv_cache_interface import MambaSpec

    specs = [group.kv_cache_spec for group in kv_cache_config.kv_cache_groups]
    return {index: spec for index, spec in enumerate(specs) if isinstance(spec, MambaSpec)}


def state_slots(half: NixlScheduler) -> StateSlots | None:
    return StateSlots(half, states) if (states := state_groups(half.kv_cache_config)) else None
