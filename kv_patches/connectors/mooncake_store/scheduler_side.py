"""Tells the workers which blocks a step has been given, and what each save's request really holds."""

import copy
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from kv_patches.connectors.mooncake_store.engine import (
    ALLOCATED,
    CORRECTION,
    STORE,
    STORES_SEAMS,
    BlockIds,
    MooncakeStoreMetadata,
    StoreJob,
    stores,
)
from kv_patches.runtime import Hook, members, own_class, wrap
from kv_patches.scheduler.protocols import Block, Request, Scheduler, SchedulerOutput


class _SchedulerWithBlockSize(Scheduler, Protocol):
    block_size: int


class StoreSteps:
    def __init__(self, scheduler: _SchedulerWithBlockSize, store_scheduler: object) -> None:
        self._scheduler, self._store_scheduler = scheduler, store_scheduler
        self._allocated: list[int] = []
        self._admitted: set[str] = set()
        wrap(store_scheduler, "update_state_after_alloc", self._admit)
        wrap(scheduler.kv_cache_manager.block_pool, "get_new_blocks", self._allocate)
        wrap(store_scheduler, "build_connector_meta", self._build)
        wrap(store_scheduler, "request_finished", self._finish)

    def _allocate(self, allocate: Callable[[int], list[Block]], num_blocks: int) -> list[Block]:
        blocks = allocate(num_blocks)
        if blocks:
            self._allocated += [block.block_id for block in blocks]
        return blocks

    def _admit(self, admit: Callable[[Request], None], request: Request) -> None:
        self._admitted.add(request.request_id)
        admit(request)

    def _finish(self, finish: Callable[[Request], object], request: Request) -> object:
        """A request that is queued or preempted has no save to wait for. 0.21 asserts that none such ends."""
        is_tracked = request.request_id in vars(self._store_scheduler)["_request_trackers"]
        return finish(request) if is_tracked else (False, None)

    def _build(
        self, build: Callable[[SchedulerOutput], MooncakeStoreMetadata], scheduler_output: SchedulerOutput
    ) -> MooncakeStoreMetadata:
        step, preempted = scheduler_output, scheduler_output.preempted_req_ids or set()
        if not preempted.isdisjoint(self._admitted):
            # Preempted between two steps and admitted again. The connector would forget that, and crash.
            step = copy.copy(step)
            step.preempted_req_ids = preempted - self._admitted
        metadata = build(step)
        metadata.preempted_req_ids = preempted
        setattr(metadata, ALLOCATED, self._allocated)
        self._allocated, self._admitted = [], set()
        for job in metadata.requests:
            if job.can_save:
                self._correct(job, step)
        return metadata

    def _correct(self, save: StoreJob, step: SchedulerOutput) -> None:
        """The connector keeps its own copy of a block table, which only grows, and its own count of tokens.

        So a save can name blocks that have left a window, tokens that are drafts or are still being
        loaded, and after a reset the blocks from before it.
        """
        scheduler, computed = self._scheduler, 0
        if scheduled := step.num_scheduled_tokens.get(save.req_id):
            request = scheduler.requests[save.req_id]
            computed = min(request.num_computed_tokens + scheduled, request.num_tokens)
        tokens = save.token_len_chunk
        if tokens > computed:
            tokens = computed - computed % scheduler.block_size
        tables = scheduler.kv_cache_manager.get_block_ids(save.req_id)
        block_ids: BlockIds = tuple(tables) if isinstance(save.block_ids, tuple) else tables[0]
        if (tokens, block_ids) != (save.token_len_chunk, save.block_ids):
            setattr(save, CORRECTION, (tokens, block_ids))


def _start_up(
    build: Callable[..., None], scheduler: _SchedulerWithBlockSize, *args: object, **kwargs: object
) -> None:
    build(*args, **kwargs)
    for store in stores(scheduler.connector):
        if store.kv_role != "kv_consumer":
            StoreSteps(scheduler, store.connector_scheduler)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "Scheduler"), "__init__", _start_up)


HOOK = Hook(
    "vllm.v1.core.sched.scheduler",
    _apply,
    (
        *STORES_SEAMS,
        *members("Scheduler", "__init__(...)", "connector", "block_size", "requests", "kv_cache_manager"),
        *members("vllm.v1.request:Request", "request_id", "num_computed_tokens", "num_tokens"),
        *members("vllm.v1.core.kv_cache_manager:KVCacheManager", "block_pool", "get_block_ids(request_id)"),
        "vllm.v1.core.block_pool:BlockPool.get_new_blocks(num_blocks)",
        *members("vllm.v1.core.sched.output:SchedulerOutput", "num_scheduled_tokens", "preempted_req_ids"),
        *members(f"{STORE}.connector:MooncakeStoreConnector", "kv_role", "connector_scheduler"),
        *members(
            f"{STORE}.scheduler:MooncakeStoreScheduler",
            "update_state_after_alloc(request, ...)",
            "build_connector_meta(scheduler_output)",
            "request_finished(request, ...)",
            "_request_trackers",
        ),
        *members(f"{STORE}.data:MooncakeStoreConnectorMetadata", "requests", "preempted_req_ids"),
        *members(f"{STORE}.data:ReqMeta", "req_id", "can_save", "token_len_chunk", "block_ids"),
    ),
)
