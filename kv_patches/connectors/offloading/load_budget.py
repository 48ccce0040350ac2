"""The loads that `sync_load_budget_bytes` puts within a step, from vLLM 0.33.

1. With `--mamba-cache-mode align` there are none, and such a hit loads as any other. The runner copies a
   request's recurrent state before the step's loads start, and the pool miscounts that request's blocks.
2. One that fails is reported by its blocks, in its own step. The worker would raise.
"""

from typing import Any

from kv_patches.connectors.offloading import releases
from kv_patches.connectors.offloading.copier import Copier, CopyResult
from kv_patches.connectors.offloading.protocols import OffloadConnector, OffloadWorker
from kv_patches.runtime import Inner, logger, state_of
from kv_patches.transfer import load_failures


class NoSyncLoads:
    def reserve(self, reserve: Inner[bool]) -> bool:
        return False


def for_states(planner: object, scheduler: Any) -> NoSyncLoads | None:
    return NoSyncLoads() if scheduler.need_mamba_block_aligned_split else None


class FailedSyncLoads:
    """Collects the blocks of one worker's failed sync loads, and lets the worker see them succeed."""

    def __init__(self, worker: OffloadWorker) -> None:
        self.blocks: set[int] = set()
        self._by_job: dict[int, list[int]] = {}
        state_of(worker, Copier).on_result.append(self._ended)

    def start(self, start: Inner[None], metadata: Any) -> None:
        for job_id, load in metadata.load_jobs.items():
            if load.sync:
                self._by_job[job_id] = releases.gpu_blocks((load.src_spec, load.dst_spec), is_save=False)
        start(metadata)

    def _ended(self, result: CopyResult) -> CopyResult:
        blocks = self._by_job.pop(result.job_id, None)
        if blocks is None or result.success:
            return result
        logger.warning("kv-patches: the offloading load %d failed", result.job_id)
        load_failures.REPORTED.record("the synchronous load %d failed", result.job_id)
        self.blocks.update(blocks)
        return CopyResult(result.job_id)


def add_failed_blocks(inner: Inner[set[int]], connector: OffloadConnector) -> set[int]:
    failed = state_of(connector.connector_worker, FailedSyncLoads)
    blocks, failed.blocks = failed.blocks, set()
    return inner() | blocks
