"""Symptom: with priority scheduling and prefix caching, a request gets wrong tokens after a preemption.

Cause: blocks enter the prefix cache when they are allocated, ahead of the step that fills them. Under
the priority policy a request can be preempted later in the same pass, and is then taken out of the
step. Its newest blocks stay in the cache with nothing in them, and the next lookup hits them.

Rule: a preempted request leaves in the cache only what some step computes.
"""

from kv_patches.engine.addresses import MANAGER, REQUEST
from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.runtime import VLLM, Intervention
from kv_patches.scheduler import releases
from kv_patches.scheduler.rules import rule

EVICTED = Intervention(
    "unwritten_blocks_evicted", "Preemptions that would have left unwritten blocks in the cache"
)

SEAMS = (
    *releases.BLOCK_SIZE_SEAMS,
    "policy",
    "vllm.v1.core.sched.request_queue:SchedulingPolicy.PRIORITY",
    f"{MANAGER}.get_blocks(request_id)",
    f"{MANAGER}.evict_blocks(block_ids)",
    f"{REQUEST}.resumable",
)


def evict_unwritten_blocks(scheduler: Scheduler, request: Request) -> None:
    cache = scheduler.kv_cache_manager
    groups = zip(releases.block_sizes(scheduler), cache.get_blocks(request.request_id).blocks, strict=False)
    # Until the pass ends, `num_computed_tokens` counts the earlier steps alone.
    unwritten = {
        block.block_id
        for size, blocks in groups
        for block in blocks[request.num_computed_tokens // size :]
        if block.block_hash is not None
    }
    if unwritten:
        EVICTED.record(
            "took %d unwritten blocks of request %r out of the cache", len(unwritten), request.request_id
        )
        cache.evict_blocks(unwritten)


PATCH = rule(
    name="scheduler.unwritten-blocks",
    symptom="With priority scheduling and prefix caching, a request gets wrong tokens after a preemption",
    upstream=("https://github.com/vllm-project/vllm/pull/19057",),
    tested=VLLM.tested(">=0.18"),
)
