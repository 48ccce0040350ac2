"""The rules of `scheduler.hybrid-hits` for a prefill that goes on from a load, or from a session's last turn.

1. Up to 0.23, each cache group takes its hit and then the blocks for a load, so one group can be given a
   free block of the next group's hit. So every group's hit leaves the free queue first.
2. Up to 0.25, with `--mamba-cache-mode align`, a chunk that starts within a block can run past its end. That
   block keeps the state from the chunk's start, and is cached as that of its end. So the chunk stops there.
"""

from collections.abc import Callable, Sequence
from types import ModuleType

from kv_patches.runtime import Hook, activity, defines, members, mentions, own_class, wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.protocols import Block, Request, Scheduler

NAME = "scheduler.hybrid-hits"


def _take_hits_first(scheduler: Scheduler) -> None:
    pool, coordinator = scheduler.kv_cache_manager.block_pool, scheduler.kv_cache_manager.coordinator

    def allocate(
        inner: Callable[[str, Sequence[Sequence[Block]], int, int], None],
        request_id: str,
        new_computed_blocks: Sequence[Sequence[Block]],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        if not num_external_computed_tokens:
            inner(request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens)
            return
        tokens = num_local_computed_tokens + num_external_computed_tokens
        # What lies before a window stays in the queue, and the load may be counting on it.
        hit = [
            block
            for group, blocks in zip(coordinator.single_type_managers, new_computed_blocks, strict=True)
            for block in blocks[group.get_num_skipped_tokens(tokens) // group.block_size :]
            if not block.is_null
        ]
        pool.touch(hit)
        inner(request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens)
        type(pool).free_blocks(pool, hit)  # The request has them now, so there is no free to defer.

    if scheduler.connector is not None and len(coordinator.single_type_managers) > 1:
        activity.mark(NAME)
        wrap(coordinator, "allocate_new_computed_blocks", allocate)


def _stop_at_block_ends(scheduler: Scheduler) -> None:
    def split(
        inner: Callable[[Request, int, int, int], int],
        request: Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        tokens = inner(request, num_new_tokens, num_new_local_computed_tokens, num_external_computed_tokens)
        start = request.num_computed_tokens + num_new_local_computed_tokens + num_external_computed_tokens
        rest_of_block = -start % vars(scheduler)["cache_config"].block_size
        if 0 < rest_of_block <= num_new_tokens and start + rest_of_block < request.num_tokens:
            return rest_of_block
        return tokens

    if vars(scheduler)["need_mamba_block_aligned_split"]:
        activity.mark(NAME)
        wrap(scheduler, "_mamba_block_aligned_split", split)


def _for_each_scheduler(start: Callable[[Scheduler], None]) -> Callable[[ModuleType], None]:
    def build(init: Callable[[], None], scheduler: Scheduler) -> None:
        init()
        start(scheduler)

    def apply(module: ModuleType) -> None:
        wrap(own_class(module, "Scheduler"), "__init__", build)

    return apply


_ALLOCATE = f"{releases.COORDINATOR}.allocate_new_computed_blocks"
_SPLIT = f"{releases.SCHEDULER}._mamba_block_aligned_split"
LOADS_GROUP_BY_GROUP = defines(_ALLOCATE) & ~mentions(_ALLOCATE, "allocate_external_computed_blocks")
RUNS_PAST_BLOCK_ENDS = defines(_SPLIT) & ~mentions(_SPLIT, "next_block_boundary")

HOOKS = (
    Hook(
        releases.MODULE,
        _for_each_scheduler(_take_hits_first),
        (
            *releases.WINDOW_SEAMS,
            *members("Scheduler", "__init__(...)", "connector"),
            *members(releases.POOL, "touch(blocks)", "free_blocks(ordered_blocks, ...)"),
            f"{_ALLOCATE}(request_id, new_computed_blocks, num_local_computed_tokens, "
            "num_external_computed_tokens)",
        ),
        when=LOADS_GROUP_BY_GROUP,
    ),
    Hook(
        releases.MODULE,
        _for_each_scheduler(_stop_at_block_ends),
        (
            *members("Scheduler", "__init__(...)", "cache_config", "need_mamba_block_aligned_split"),
            f"{_SPLIT}(request, num_new_tokens, num_new_local_computed_tokens, "
            "num_external_computed_tokens, ...)",
        ),
        when=RUNS_PAST_BLOCK_ENDS,
    ),
)
