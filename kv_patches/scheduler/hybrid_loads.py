"""The rules of `scheduler.hybrid-hits` for a prefill that goes on from a load, or from a session's last turn.

1. Up to 0.23, each cache group takes its hit and then the blocks for a load, so one group can be given a
   free block of the next group's hit. So every group's hit leaves the free queue first.
2. Up to 0.25, with `--mamba-cache-mode align`, a chunk that starts within a block can run past its end. That
   block keeps the state from the chunk's start, and is cached as that of its end. So the chunk stops there.
3. Up to 0.25, the step that starts an async load also zeroes its blocks, and on a device the zeroing can
   come second. So the blocks that such a load fills are not zeroed. If it fails they are freed, and zeroed
   when they are next given out.
"""

from collections.abc import Callable, Sequence
from types import ModuleType

from kv_patches.engine.protocols import Block, Request, Scheduler
from kv_patches.runtime import Hook, activity, defines, members, mentions, own_class, wrap
from kv_patches.scheduler import releases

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


def _fills_last_block(scheduler: Scheduler, request: Request) -> bool:
    """Whether the load writes all of its last block. An old recurrent state left there reads as NaN."""
    params, size = request.kv_transfer_params, scheduler.vllm_config.cache_config.block_size
    if isinstance(params, dict) and params.get("remote_block_size") not in (None, size):
        return False
    loader = releases.loader_of(scheduler.connector, request.request_id)
    return not releases.is_kind(loader, "MooncakeLayerwiseConnector")


def _zero_no_loaded_block(scheduler: Scheduler) -> None:
    manager = scheduler.kv_cache_manager
    loads: dict[str, range] = {}
    """The tokens that each request of this pass loads."""

    def note(
        inner: Callable[[str, Sequence[Sequence[Block]], int, int], None],
        request_id: str,
        new_computed_blocks: Sequence[Sequence[Block]],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        inner(request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens)
        if num_external_computed_tokens:
            end = num_local_computed_tokens + num_external_computed_tokens
            loads[request_id] = range(num_local_computed_tokens, end)

    def take(inner: Callable[[], list[int]]) -> list[int]:
        new, filled = inner(), set[int]()
        while loads:
            request_id, tokens = loads.popitem()
            request = scheduler.requests.get(request_id)
            if request is None or request.status.name != "WAITING_FOR_REMOTE_KVS":
                continue
            is_whole = _fills_last_block(scheduler, request)
            for table, size in zip(manager.get_block_ids(request_id), sizes, strict=True):
                end = -(-tokens.stop // size) if is_whole else tokens.stop // size
                filled.update(table[tokens.start // size : end])
        return [block for block in new if block not in filled] if filled else new

    if scheduler.connector is not None and vars(scheduler)["needs_kv_cache_zeroing"]:
        activity.mark(NAME)
        sizes = releases.block_sizes(scheduler)
        wrap(manager.coordinator, "allocate_new_computed_blocks", note)
        wrap(manager, "take_new_block_ids", take)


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
    Hook(
        releases.MODULE,
        _for_each_scheduler(_zero_no_loaded_block),
        (
            *releases.BLOCK_SIZE_SEAMS,
            *releases.CHILDREN_SEAMS,
            *members("Scheduler", "__init__(...)", "connector", "requests", "needs_kv_cache_zeroing"),
            *members(releases.MANAGER, "take_new_block_ids()", "get_block_ids(request_id)"),
            f"{releases.REQUEST}.kv_transfer_params",
            f"{releases.STATUS}.WAITING_FOR_REMOTE_KVS",
            f"{_ALLOCATE}(request_id, new_computed_blocks, num_local_computed_tokens, "
            "num_external_computed_tokens)",
        ),
        when=releases.ZEROES_LOADED_BLOCKS,
    ),
)
