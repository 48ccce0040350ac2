"""Fails a request that this server is about to compute and cannot.

Computing locally is the fallback of a refused hand-off, a failed load, a preemption and a deadlock. It is
not safe in two cases:

1. The request's media are stand-ins, so only a load can give the KV of their positions.
2. The workers have freed the weights that a prefill needs, so a step can only decode.

Every fallback leads through the waiting queue, and so to `allocate_slots`, which is told where the request
would start. The rule is applied there, whatever the route. The one exception is a running request that a
failed load has moved back.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, finalize

from kv_patches.engine.addresses import MANAGER, STATUS
from kv_patches.engine.protocols import KVCacheBlocks, Request, Scheduler
from kv_patches.runtime import Inner, Intervention, state_of
from kv_patches.scheduler import releases
from kv_patches.scheduler.request_errors import RequestErrors

RULE = "refusing a local prefill"
"""Both patches that know of such a case turn it on."""
REFUSED_PREFILLS = Intervention(
    "refused_prefills", "Requests that failed because this server could neither load nor compute their prompt"
)
_ARGUMENTS = (
    "num_new_tokens",
    "num_new_computed_tokens",
    "new_computed_blocks",
    "num_lookahead_tokens",
    "num_external_computed_tokens",
    "delay_cache_blocks",
)


class StepLimit(NamedTuple):
    """What a step can still compute for one request, on workers that cannot prefill."""

    tokens: int
    is_sparse: bool
    """Sparse attention counts no drafts, and takes a request's very first token for a prefill."""


LIMITS: dict[int, StepLimit] = {}
"""By the `id` of a server's `KVTransferConfig`, which the engine's copies of its config share."""


def set_limit(config: Any, limit: StepLimit) -> None:
    """Records a server's limit beside its config, since the engine rebuilds a config from its attributes."""
    key = id(config.kv_transfer_config)
    if key not in LIMITS:
        finalize(config.kv_transfer_config, LIMITS.pop, key, None)
    known = LIMITS.get(key, limit)
    LIMITS[key] = StepLimit(min(known.tokens, limit.tokens), known.is_sparse or limit.is_sparse)


class LocalPrefill:
    def __init__(self, scheduler: Scheduler) -> None:
        self.stand_ins: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        """For each request that has any, the position after the last."""
        self._scheduler = scheduler
        self._key = id(scheduler.vllm_config.kv_transfer_config)
        self._longest_chunk = releases.longest_chunk(scheduler)

    def has_work(self) -> bool:
        scheduler = self._scheduler
        return bool(self._key in LIMITS or self.stand_ins) and len(scheduler.requests) > len(
            scheduler.running
        )

    def objection(self, request: Request, start: int, planned: int = 0) -> str | None:
        """Why the request cannot be computed from position `start` on, in a step of `planned` tokens."""
        if start < self.stand_ins.get(request, 0):
            return (
                f"the KV of this request is missing from token {start} on, and cannot be computed here: this "
                "server may have only a stand-in for its media. Send it through a prefill server again"
            )
        limit, missing = LIMITS.get(self._key), request.num_tokens - start
        # Some of vllm-ascend's schedulers add drafts to a prompt's chunk, and MLA counts those.
        longest = max(
            min(missing, self._longest_chunk or missing), 0 if limit is None or limit.is_sparse else planned
        )
        if limit and (longest > limit.tokens or (limit.is_sparse and not start)):
            return (
                f"the KV of this request is missing from token {start} on, and this decode server cannot "
                "prefill: it has freed the weights for that. Send the request through a prefill server"
            )
        return None

    def allocate_slots(
        self, allocate: Inner[KVCacheBlocks | None], request: Request, *args: Any, **kwargs: Any
    ) -> KVCacheBlocks | None:
        """Refuses blocks to a request that cannot be computed. The scheduler takes that for a full pool."""
        if request.status.name != "RUNNING":
            given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
            found = given.get("num_new_computed_tokens", 0) + given.get("num_external_computed_tokens", 0)
            start = request.num_computed_tokens or releases.start_after_hit(request, found)
            if not given.get("delay_cache_blocks") and self._refuses(request, start, given["num_new_tokens"]):
                return None
        return allocate(request, *args, **kwargs)

    def check_moved_back(self, damaged: set[str]) -> None:
        """Fails each running request that a failed load has moved back to where it cannot be computed."""
        if self._scheduler.recompute_kv_load_failures:
            for request in self._scheduler.running:
                if request.request_id in damaged:
                    self._refuses(request, request.num_computed_tokens)

    def _refuses(self, request: Request, start: int, planned: int = 0) -> bool:
        if why := self.objection(request, start, planned):
            REFUSED_PREFILLS.record("request %r", request.request_id)
            state_of(self._scheduler, RequestErrors).fail(request, why)
        return why is not None


SEAMS = (
    *RequestErrors.SEAMS,
    f"{MANAGER}.allocate_slots(request, {', '.join(_ARGUMENTS)}, ...)",
    "recompute_kv_load_failures",
    f"{STATUS}.RUNNING",
    "vllm.config.scheduler:SchedulerConfig.long_prefill_token_threshold",
)
