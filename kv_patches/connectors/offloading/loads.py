"""Symptom: a server with `--kv-offloading-size` dies or hangs when it loads, above all after a cache reset.

Cause: the connector offers loads that its own later steps cannot make, and a reset leaves its jobs behind.

Rules:
1. A request is offered a load only if the lookup has covered every block that the load fills, and if
   `transfer/cache_hits.py` allows it.
2. A load waits for the request's saves, and on a model whose new blocks are zeroed, for the zeroing.
3. A request that is preempted between two steps may load in the next.
4. A reset of the cache forgets every job, and may follow another at once.
"""

import copy
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from kv_patches.connectors.offloading import engine
from kv_patches.connectors.offloading.engine import (
    BY_REQUEST,
    CONNECTOR,
    PLANNER,
    STATES,
    OffloadConnector,
)
from kv_patches.engine.protocols import CacheGroupManager, Request, Result, Scheduler, SchedulerOutput
from kv_patches.runtime import (
    VLLM,
    Hook,
    Message,
    Patch,
    defines,
    members,
    mentions,
    own_class,
    release,
    wrap,
)
from kv_patches.scheduler import releases
from kv_patches.scheduler.waiting import Offer
from kv_patches.transfer import cache_hits, saves


def lookup_covers(window: CacheGroupManager, chunk: int, local: int, end: int) -> bool:
    """Whether a load from `local` to `end` tokens stays within the chunks that the lookup has found.

    The lookup takes as many chunks as a window fills that ends with a chunk. A window that ends within
    one can reach a chunk further back, and a recurrent state is stored only for the end of a block.
    """
    size = window.block_size
    reach = end - window.get_num_skipped_tokens(end)
    if reach == 1:
        return end % size == 0
    first, last = max(local, end - reach) // size, -(-end // size)
    chunks = -(-(reach + 1) // (chunk * size))
    return last - first <= chunks * chunk and (last - 1) // chunk - first // chunk < chunks


class OffloadLoads:
    def __init__(self, scheduler: Scheduler, connector: OffloadConnector) -> None:
        self._planner = planner = connector.connector_scheduler
        self._windows = releases.window_groups(scheduler)
        self._sizes = releases.block_sizes(scheduler)
        self._by_job = engine.reports_by_job(planner)
        wrap(planner, "get_num_new_matched_tokens", self._offer)
        if self._by_job:
            wrap(planner, "build_connector_meta", self._build)
        if hasattr(planner, "reset_cache"):
            wrap(planner, "reset_cache", self._reset)

    def _offer(
        self, match: Callable[[Request, int], Offer], request: Request, num_computed_tokens: int
    ) -> Offer:
        tokens, is_async = match(request, num_computed_tokens)
        if not tokens:
            return tokens, is_async
        if cache_hits.computes_whole_prompt(request) or not self._can_load(num_computed_tokens, tokens):
            return cache_hits.decline(request, tokens)
        if self._by_job and self._planner._req_status[request.request_id].transfer_jobs:
            return None, False
        return tokens, is_async

    def _can_load(self, local: int, tokens: int) -> bool:
        end = local + tokens
        if any(local % size for size in self._sizes):
            return False
        if not self._by_job:
            # The connector counts local blocks by their hashes, and those outside a window have none.
            return not local or all(
                each.get_num_skipped_tokens(end) < each.block_size for each in self._windows.values()
            )
        if hasattr(self._planner.config.kv_group_configs[0], "load_window_size_in_chunks"):  # from 0.30
            return True
        chunk = engine.blocks_per_chunk(self._planner)
        return all(lookup_covers(each, chunk, local, end) for each in self._windows.values())

    def _build(self, build: Callable[[SchedulerOutput], Result], scheduler_output: SchedulerOutput) -> Result:
        """Hides the preemption of a request that loads in this step, at which the connector asserts."""
        step, preempted = scheduler_output, scheduler_output.preempted_req_ids
        if preempted and (loads := self._planner._current_batch_load_jobs):
            step = copy.copy(step)
            step.preempted_req_ids = preempted - {job.req_id for job in loads.values()}
        return build(step)

    def _reset(self, reset: Callable[[], None]) -> None:
        planner = self._planner
        earlier, planner._current_batch_jobs_to_flush = planner._current_batch_jobs_to_flush, set()
        reset()
        planner._current_batch_jobs_to_flush |= earlier
        for request_id, state in list(planner._req_status.items()):
            state.transfer_jobs.clear()
            if state.req.is_finished():
                del planner._req_status[request_id]


class _ZeroingConfig(Protocol):
    needs_kv_cache_zeroing: bool


class _LoadingConnector(Protocol):
    _kv_cache_config: _ZeroingConfig
    _connector_metadata: object


def _load_after_zeroing(start: Callable[[], None], connector: _LoadingConnector) -> None:
    """Waits for the zeroing of new blocks, which is on the model's stream and not on the load's."""
    if connector._kv_cache_config.needs_kv_cache_zeroing and vars(connector._connector_metadata)["load_jobs"]:
        import torch

        torch.accelerator.current_stream().synchronize()
    start()


def _order_loads(module: ModuleType) -> None:
    wrap(own_class(module, "OffloadingConnector"), "start_load_kv", _load_after_zeroing)


_SEAMS = (
    *releases.WINDOW_SEAMS,
    f"{CONNECTOR}.connector_scheduler",
    f"{PLANNER}.get_num_new_matched_tokens(request, num_computed_tokens)",
    *cache_hits.SEAMS,
)
_JOB_SEAMS = (
    *engine.STATE_SEAMS,
    *members(PLANNER, "_current_batch_jobs_to_flush", "_current_batch_load_jobs"),
    f"{STATES}:RequestOffloadState.transfer_jobs",
    f"{STATES}:TransferJob.req_id",
)

PATCH = Patch(
    name="worker.offloading-loads",
    symptom="With --kv-offloading-size, a load after a preemption or a cache reset kills the engine or hangs",
    upstream=releases.links("issues", 46014),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.34"),
    not_needed={
        "its connector takes a load, or another reset, right after a reset": defines(
            f"{PLANNER}._reset_fence"
        )
        & ~mentions(f"{PLANNER}.reset_cache", "_current_batch_jobs_to_flush")
    },
    hooks=(
        saves.scheduler_hook(CONNECTOR, OffloadLoads, _SEAMS),
        cache_hits.recurrent_states_hook(CONNECTOR),
        Hook(releases.MODULE, lambda module: None, _JOB_SEAMS, when=~BY_REQUEST),
        releases.expects(f"{PLANNER}.reset_cache", where=defines(f"{PLANNER}._stale_job_threshold")),
        releases.expects(
            f"{STATES}:GroupOffloadConfig.load_window_size_in_chunks", where=release(VLLM, ">=0.30")
        ),
        Hook(
            engine.MODULE,
            _order_loads,
            (
                *members(
                    "OffloadingConnector", "start_load_kv(...)", "_kv_cache_config", "_connector_metadata"
                ),
                "OffloadingConnectorMetadata.load_jobs",
                "vllm.v1.kv_cache_interface:KVCacheConfig.needs_kv_cache_zeroing",
            ),
            when=~BY_REQUEST & releases.ZEROES_LOADED_BLOCKS,
        ),
    ),
    connector="OffloadingConnector",
    cause="The connector offers a load that it cannot make, or a cache reset has left its jobs behind",
    messages=(
        "assert not req_status.transfer_jobs",
        Message("assert self._jobs[any_jid].is_store", within="in build_connector_meta"),
        "assert not self._current_batch_jobs_to_flush",
        "assert num_external_tokens == num_pending_gpu_blocks * self.gpu_block_size",
        Message("AssertionError: Block ... not found in cache", within="in prepare_load"),
    ),
)
