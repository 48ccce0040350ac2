"""Symptom: with priority scheduling and prefix caching, a request gets wrong tokens after a preemption.

Cause: blocks enter the prefix cache when they are allocated, ahead of the step that fills them. Under
the priority policy a request can be preempted later in the same pass, and is then taken out of the
step. Its newest blocks stay in the cache with nothing in them, and the next lookup hits them.

Rule: a preempted request leaves in the cache only what some step computes.
"""

from typing import Any

from kv_patches.runtime import VLLM, Intervention, Patch
from kv_patches.scheduler.attach import on_every_scheduler, wrap

EVICTED = Intervention(
    "unwritten_blocks_evicted", "Preemptions that would have left unwritten blocks in the cache"
)

_CORE = "vllm.v1.core"


class UnwrittenBlocks:
    SEAMS = (
        "Scheduler._preempt_request(request, ...)",
        "Scheduler.policy",
        f"{_CORE}.kv_cache_manager:KVCacheManager.get_blocks(request_id)",
        f"{_CORE}.kv_cache_manager:KVCacheManager.evict_blocks(block_ids)",
        f"{_CORE}.kv_cache_coordinator:KVCacheCoordinator.single_type_managers",
        f"{_CORE}.single_type_kv_cache_manager:SingleTypeKVCacheManager.block_size",
    )

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        if scheduler.policy.name == "PRIORITY":
            wrap(scheduler, "_preempt_request", self._preempt)

    def _preempt(self, preempt: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        cache = self._scheduler.kv_cache_manager
        groups = zip(
            cache.coordinator.single_type_managers, cache.get_blocks(request.request_id).blocks, strict=False
        )
        # Until the pass ends, `num_computed_tokens` counts the earlier steps alone.
        unwritten = {
            block.block_id
            for manager, blocks in groups
            for block in blocks[request.num_computed_tokens // manager.block_size :]
            if block.block_hash is not None
        }
        if unwritten:
            EVICTED.record(
                "took %d unwritten blocks of request %r out of the cache", len(unwritten), request.request_id
            )
            cache.evict_blocks(unwritten)
        return preempt(request, *args, **kwargs)


PATCH = Patch(
    name="scheduler.unwritten-blocks",
    symptom="With priority scheduling and prefix caching, a request gets wrong tokens after a preemption",
    upstream=("https://github.com/vllm-project/vllm/pull/19057",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(on_every_scheduler(UnwrittenBlocks, *UnwrittenBlocks.SEAMS),),
)
