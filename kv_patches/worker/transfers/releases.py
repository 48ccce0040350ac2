"""What the schedulers of different releases do in different ways, each under one name."""

import functools
import inspect
from typing import Any

from kv_patches.runtime import defines, mentions
from kv_patches.scheduler.attach import SCHEDULER

DEFERS_FREES = defines(f"{SCHEDULER}.deferred_frees")
FREES_AT_ONCE = mentions(f"{SCHEDULER}._preempt_request", "kv_cache_manager") & ~DEFERS_FREES

MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
POOL = "vllm.v1.core.block_pool:BlockPool"
QUEUE = "vllm.v1.core.sched.request_queue:RequestQueue"

BLOCK_COUNT_SEAMS = (
    f"{MANAGER}.coordinator",
    f"{MANAGER}.empty_kv_cache_blocks",
    f"{POOL}.get_num_free_blocks()",
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator.get_num_blocks_to_allocate"
    "(request_id, num_tokens, new_computed_blocks, num_encoder_tokens, total_computed_tokens, ...)",
)
BLOCK_SIZE_SEAMS = (
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator.single_type_managers",
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager.block_size",
)
UNLOAD_SEAMS = (
    "Scheduler.waiting",
    "Scheduler.skipped_waiting | Scheduler.kv_holding_waiting",
    f"{MANAGER}.free(request)",
    f"{QUEUE}.prepend_request(request)",
    f"{QUEUE}.remove_request(request)",
)


def block_sizes(scheduler: Any) -> list[int]:
    """The tokens in a block, for each cache group."""
    return [group.block_size for group in scheduler.kv_cache_manager.coordinator.single_type_managers]


def blocks_needed(
    scheduler: Any, request: Any, computed: int, tokens: int, lookahead: int = 0, hit: Any = None
) -> int:
    """The free blocks that it takes for `request` to hold `tokens`. `hit` is its prefix-cache hit."""
    manager = scheduler.kv_cache_manager
    local = {"num_local_computed_tokens": computed} if _counts_local_tokens() else {}
    return manager.coordinator.get_num_blocks_to_allocate(
        request_id=request.request_id,
        num_tokens=min(tokens + lookahead, scheduler.max_model_len),
        new_computed_blocks=(hit or manager.empty_kv_cache_blocks).blocks,
        num_encoder_tokens=0,
        total_computed_tokens=computed,
        num_tokens_main_model=tokens,
        **local,
    )


@functools.cache
def _counts_local_tokens() -> bool:
    """From 0.26."""
    from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator

    count = KVCacheCoordinator.get_num_blocks_to_allocate
    return "num_local_computed_tokens" in inspect.signature(count).parameters


def load_queue(scheduler: Any) -> Any:
    """Where a request waits during and after its load."""
    return (
        scheduler.kv_holding_waiting
        if hasattr(scheduler, "kv_holding_waiting")
        else scheduler.skipped_waiting
    )


def set_computed(scheduler: Any, request: Any, tokens: int) -> None:
    request.num_computed_tokens = tokens
    if hasattr(scheduler, "_refresh_queued_workload"):  # 0.35
        scheduler._refresh_queued_workload(request)


def unload(scheduler: Any, request: Any) -> None:
    """Takes the blocks and the reservation of a waiting request whose load has ended."""
    if hasattr(scheduler, "_free_request_blocks"):  # from 0.24
        scheduler._free_request_blocks(request)
    else:
        scheduler.kv_cache_manager.free(request)
    set_computed(scheduler, request, 0)
    if hasattr(scheduler, "_inflight_prefills"):  # from 0.23
        scheduler._inflight_prefills.discard(request)
    if hasattr(scheduler, "_set_kv_fetch_stage"):  # 0.32 and later
        scheduler._set_kv_fetch_stage(request, None)
    if hasattr(scheduler, "_unreserve_parked"):  # 0.35
        scheduler._unreserve_parked(request)
    queue = load_queue(scheduler)
    if any(each is request for each in queue):
        queue.remove_request(request)
        scheduler.waiting.prepend_request(request)
