"""The loads that `sync_load_budget_bytes` puts within a step, from vLLM 0.33.

1. With `--mamba-cache-mode align` there are none, and such a hit loads as any other. The runner copies a
   request's recurrent state before the step's loads start, and the pool miscounts that request's blocks.
2. One that fails is reported by its blocks, in its own step. The worker would raise.
"""

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Protocol

from kv_patches.connectors.offloading import engine
from kv_patches.connectors.offloading.engine import (
    CONNECTOR,
    PLANNER,
    STATES,
    CopyResult,
    EndedCopy,
    OffloadConnector,
    OffloadWorker,
)
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import Hook, defines, logger, members, own_class, state_of, wrap
from kv_patches.scheduler import releases
from kv_patches.transfer import load_failures, saves


class _PlannedLoad(Protocol):
    sync: bool
    src_spec: object
    dst_spec: object


class _PlannedLoads(Protocol):
    load_jobs: Mapping[int, _PlannedLoad]


def _keep_states_asynchronous(scheduler: Scheduler, connector: OffloadConnector) -> None:
    if vars(scheduler)["need_mamba_block_aligned_split"]:
        wrap(connector.connector_scheduler, "_reserve_sync_load", lambda reserve: False)


class FailedSyncLoads:
    """Collects the blocks of one worker's failed sync loads, and lets the worker see them succeed."""

    def __init__(self, worker: OffloadWorker) -> None:
        self.blocks: set[int] = set()
        self._by_job: dict[int, list[int]] = {}
        wrap(worker.worker, "get_finished", self._take_results)

    def note(self, metadata: _PlannedLoads) -> None:
        for job_id, load in metadata.load_jobs.items():
            if load.sync:
                self._by_job[job_id] = engine.gpu_blocks((load.src_spec, load.dst_spec), is_save=False)

    def _take_results(self, get_finished: Callable[[], Iterable[CopyResult]]) -> list[CopyResult]:
        return [self._ended(result) for result in get_finished()]

    def _ended(self, result: CopyResult) -> CopyResult:
        blocks = self._by_job.pop(result.job_id, None)
        if blocks is None or result.success:
            return result
        logger.warning("kv-patches: the offloading load %d failed", result.job_id)
        load_failures.REPORTED.record("the synchronous load %d failed", result.job_id)
        self.blocks.update(blocks)
        return EndedCopy(result.job_id)


def _start_loads(
    start: Callable[[_PlannedLoads], None], worker: OffloadWorker, metadata: _PlannedLoads
) -> None:
    state_of(worker, FailedSyncLoads).note(metadata)
    start(metadata)


def _add_failed_blocks(inner: Callable[[], set[int]], connector: OffloadConnector) -> set[int]:
    failed = state_of(connector.connector_worker, FailedSyncLoads)
    blocks, failed.blocks = failed.blocks, set()
    return inner() | blocks


def _patch_worker(module: ModuleType) -> None:
    wrap(own_class(module, "OffloadingConnectorWorker"), "start_kv_transfers", _start_loads)


def _patch_connector(module: ModuleType) -> None:
    wrap(own_class(module, "OffloadingConnector"), "get_block_ids_with_load_errors", _add_failed_blocks)


_HAS_SYNC_LOADS = defines(f"{STATES}:SchedulerOffloadConfig.sync_load_budget_bytes")

HOOKS = (
    saves.scheduler_hook(
        CONNECTOR,
        _keep_states_asynchronous,
        ("Scheduler.need_mamba_block_aligned_split", f"{PLANNER}._reserve_sync_load(...)"),
        when=_HAS_SYNC_LOADS,
    ),
    Hook(
        engine.MODULE,
        _patch_connector,
        ("OffloadingConnector.get_block_ids_with_load_errors()",),
        when=_HAS_SYNC_LOADS,
    ),
    Hook(
        f"{releases.CONNECTORS}.offloading.worker",
        _patch_worker,
        (
            *members("OffloadingConnectorWorker", "worker", "start_kv_transfers(metadata)"),
            *members(f"{engine.COMMON}:TransferJob", "sync", "src_spec", "dst_spec"),
            f"{engine.COMMON}:OffloadingConnectorMetadata.load_jobs",
        ),
        when=_HAS_SYNC_LOADS,
    ),
)
