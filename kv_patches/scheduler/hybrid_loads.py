"""The rules of `scheduler.hybrid-hits` for a prefill that goes on from a load, or from a session's last turn.

1. Up to 0.23, each cache group takes its hit and then the blocks for a load, so one group can be given a
   free block of the next group's hit. So every group's hit leaves the free queue first.
2. Up to 0.25, with `--mamba-cache-mode align`, a chunk that starts within a block can run past its end. That
   block keeps the state from the chunk's start, and is cached as that of its end. So the chunk stops there.
3. Up to 0.25, the step that starts a load also zeroes its blocks, and on a device the zeroing can
   come second. So the blocks that a load fills are not zeroed. If it fails they are freed, and zeroed
   when they are next given out.
4. Up to 0.22, with `--mamba-cache-mode align`, the scheduler dies on an assertion that nothing is loaded.
   So the request waits a pass and is then computed, or fails if its connector's offer cannot be declined.
"""

from collections.abc import Sequence

from kv_patches.engine import traits
from kv_patches.engine.addresses import MANAGER, POOL, REQUEST, SCHEDULER, STATUS
from kv_patches.engine.children import CHILDREN_SEAMS, loader_of
from kv_patches.engine.protocols import Block, Request, Scheduler
from kv_patches.runtime import Inner, Intervention, activity, members, state_of
from kv_patches.scheduler import releases
from kv_patches.scheduler.request_errors import RequestErrors
from kv_patches.scheduler.waiting import Unloading

NAME = "scheduler.hybrid-hits"
UNLOADABLE = Intervention(
    "unloadable_hits", "Loads that this vLLM cannot make into a hybrid model's prefix cache"
)
_CANNOT_LOAD = (
    "vLLM before 0.23 cannot load KV for a hybrid model with prefix caching. Start the server with "
    "--no-enable-prefix-caching"
)
SEAMS = (
    *Unloading.SEAMS,
    *releases.WINDOW_SEAMS,
    *CHILDREN_SEAMS,
    *members(SCHEDULER, "connector", "requests", "needs_kv_cache_zeroing", "need_mamba_block_aligned_split"),
    *members(POOL, "touch(blocks)", "free_blocks(ordered_blocks, ...)"),
    f"{MANAGER}.get_block_ids(request_id)",
    f"{REQUEST}.kv_transfer_params",
    f"{STATUS}.WAITING_FOR_REMOTE_KVS",
)


class HybridLoads:
    def __init__(self, scheduler: Scheduler) -> None:
        activity.mark(NAME)
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        self._loads: dict[str, range] = {}
        """The tokens that each request of this pass loads."""

    def take_hits_first(
        self,
        allocate: Inner[None],
        request_id: str,
        new_computed_blocks: Sequence[Sequence[Block]],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        pool, groups = self._manager.block_pool, self._manager.coordinator.single_type_managers
        tokens = num_local_computed_tokens + num_external_computed_tokens
        # What lies before a window stays in the queue, and the load may be counting on it.
        hit = [
            block
            for group, blocks in (
                zip(groups, new_computed_blocks, strict=True) if num_external_computed_tokens else ()
            )
            for block in blocks[group.get_num_skipped_tokens(tokens) // group.block_size :]
            if not block.is_null
        ]
        pool.touch(hit)
        allocate(request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens)
        type(pool).free_blocks(pool, hit)  # The request has them now, so there is no free to defer.

    def stop_at_block_ends(
        self,
        split: Inner[int],
        request: Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        try:
            tokens = split(
                request, num_new_tokens, num_new_local_computed_tokens, num_external_computed_tokens
            )
        except (
            AssertionError
        ):  # Only the call can tell, since some of vllm-ascend's releases replace the method.
            if not num_external_computed_tokens:
                raise
            self._do_without_load(request)
            return 0
        start = request.num_computed_tokens + num_new_local_computed_tokens + num_external_computed_tokens
        rest_of_block = -start % self._scheduler.vllm_config.cache_config.block_size
        if 0 < rest_of_block <= num_new_tokens and start + rest_of_block < request.num_tokens:
            return rest_of_block
        return tokens

    def _do_without_load(self, request: Request) -> None:
        without_load = state_of(self._scheduler, Unloading).without_load
        if request in without_load:
            state_of(self._scheduler, RequestErrors).fail(request, _CANNOT_LOAD)
        else:
            UNLOADABLE.record("request %r: %s", request.request_id, _CANNOT_LOAD)
            without_load.add(request)

    def note_load(
        self,
        allocate: Inner[None],
        request_id: str,
        new_computed_blocks: Sequence[Sequence[Block]],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        allocate(request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens)
        if num_external_computed_tokens:
            end = num_local_computed_tokens + num_external_computed_tokens
            self._loads[request_id] = range(num_local_computed_tokens, end)

    def zero_no_loaded_block(self, take: Inner[list[int]]) -> list[int]:
        new, filled = take(), set[int]()
        while self._loads:
            request_id, tokens = self._loads.popitem()
            request = self._scheduler.requests.get(request_id)
            if request is None:
                continue
            is_async = request.status.name == "WAITING_FOR_REMOTE_KVS"
            is_whole, sizes = (
                is_async and self._fills_last_block(request),
                releases.block_sizes(self._scheduler),
            )
            for table, size in zip(self._manager.get_block_ids(request_id), sizes, strict=True):
                end = -(-tokens.stop // size) if is_whole else tokens.stop // size
                filled.update(table[tokens.start // size : end])
        return [block for block in new if block not in filled] if filled else new

    def _fills_last_block(self, request: Request) -> bool:
        """Whether the load writes all of its last block. An old recurrent state left there reads as NaN."""
        params, size = request.kv_transfer_params, self._scheduler.vllm_config.cache_config.block_size
        if isinstance(params, dict) and params.get("remote_block_size") not in (None, size):
            return False
        return not traits.loads_only_the_prompts_slots(
            loader_of(self._scheduler.connector, request.request_id)
        )


def with_several_groups(coordinator: object, scheduler: Scheduler) -> HybridLoads | None:
    has_fault = scheduler.connector is not None and len(releases.block_sizes(scheduler)) > 1
    return state_of(scheduler, HybridLoads) if has_fault else None


def with_zeroing(part: object, scheduler: Scheduler) -> HybridLoads | None:
    has_fault = scheduler.connector is not None and vars(scheduler)["needs_kv_cache_zeroing"]
    return state_of(scheduler, HybridLoads) if has_fault else None


def with_aligned_chunks(scheduler: Scheduler) -> HybridLoads | None:
    return state_of(scheduler, HybridLoads) if vars(scheduler)["need_mamba_block_aligned_split"] else None
