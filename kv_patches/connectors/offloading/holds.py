"""Gives the connector's saves to `transfer/saves.py`, which keeps each step off the blocks that they read.

The connector has fences of its own, but misses some of the ways in which a block goes to another request:
a cache reset, the load of another child of `MultiConnector`, and the V2 runner's zeroing.
"""

import functools

from kv_patches.connectors.offloading import releases
from kv_patches.connectors.offloading.copier import Copier, CopyResult
from kv_patches.connectors.offloading.protocols import OffloadConnector, OffloadWorker
from kv_patches.engine.protocols import SchedulerOutput
from kv_patches.ranks.save_holds import HeldSave, SaveHolds
from kv_patches.runtime import Inner, state_of
from kv_patches.transfer import saves


class OffloadAllocations(saves.Allocations):
    def __init__(self, connector: OffloadConnector, scheduler: object) -> None:
        super().__init__()
        planner = connector.connector_scheduler
        self._planner = planner if releases.knows_allocations(planner) else None

    def send(self, build: Inner[object], scheduler_output: SchedulerOutput) -> object:
        """Also tells the connector of the blocks, since it plans a finished request's last save only now."""
        if self._planner is not None:
            self._planner._current_batch_allocated_block_ids.update(self.blocks)
        return super().send(build, scheduler_output)


class OffloadHolds(SaveHolds):
    def __init__(self, worker: OffloadWorker) -> None:
        super().__init__()
        self._worker = worker
        self._by_job: dict[int, HeldSave] = {}
        state_of(worker, Copier).on_result.append(self._release)

    def hold(self, prepare: Inner[None]) -> None:
        prepare()
        for job_id, *specs in self._worker._unsubmitted_store_jobs:
            if job_id not in self._by_job:
                blocks = releases.gpu_blocks(specs, is_save=True)
                self._by_job[job_id] = self.watch("", blocks, finish=functools.partial(self._finish, job_id))

    def _finish(self, job_id: int) -> None:
        if self._worker._unsubmitted_store_jobs:  # Only on 0.18, which submits them later in the step.
            self._worker.handle_preemptions(set())
        self._worker.worker.wait({job_id})

    def _release(self, result: CopyResult) -> CopyResult:
        if save := self._by_job.pop(result.job_id, None):
            self.end(save)
        return result


def holds_of(connector: OffloadConnector) -> SaveHolds:
    return state_of(connector.connector_worker, OffloadHolds)
