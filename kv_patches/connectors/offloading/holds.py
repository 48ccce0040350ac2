"""Gives the connector's saves to `transfer/saves.py`, which keeps each step off the blocks that they read.

The connector has fences of its own, but misses some of the ways in which a block goes to another request:
a cache reset, the load of another child of `MultiConnector`, and the V2 runner's zeroing.
"""

import functools
from collections.abc import Callable, Iterable

from kv_patches.connectors.offloading import engine
from kv_patches.connectors.offloading.engine import (
    CONNECTOR,
    PLANNER,
    WORKER,
    CopyResult,
    OffloadConnector,
    OffloadWorker,
)
from kv_patches.engine.protocols import Result, Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import HeldSave, SaveHolds
from kv_patches.runtime import members, state_of, wrap
from kv_patches.transfer import saves


def _follow_allocations(scheduler: Scheduler, connector: OffloadConnector) -> None:
    given_out, planner = saves.allocations(scheduler, connector), connector.connector_scheduler

    def build(build: Callable[[SchedulerOutput], Result], scheduler_output: SchedulerOutput) -> Result:
        """Tells it of the blocks given out, since it plans a finished request's last save only now."""
        planner._current_batch_allocated_block_ids.update(block.block_id for block in given_out.blocks)
        return build(scheduler_output)

    if engine.knows_allocations(planner):
        wrap(planner, "build_connector_meta", build)


class OffloadHolds(SaveHolds):
    def __init__(self, worker: OffloadWorker) -> None:
        super().__init__()
        self._worker = worker
        self._by_job: dict[int, HeldSave] = {}
        wrap(worker, "prepare_store_kv", self._hold)
        wrap(worker.worker, "get_finished", self._release)

    def _hold(self, prepare: Callable[[object], None], metadata: object) -> None:
        prepare(metadata)
        for job_id, *specs in self._worker._unsubmitted_store_jobs:
            if job_id not in self._by_job:
                blocks = engine.gpu_blocks(specs, is_save=True)
                self._by_job[job_id] = self.watch("", blocks, finish=functools.partial(self._finish, job_id))

    def _finish(self, job_id: int) -> None:
        if self._worker._unsubmitted_store_jobs:  # Only on 0.18, which submits them later in the step.
            self._worker.handle_preemptions(set())
        self._worker.worker.wait({job_id})

    def _release(self, get_finished: Callable[[], Iterable[CopyResult]]) -> Iterable[CopyResult]:
        results = get_finished()
        for result in results:
            if save := self._by_job.pop(result.job_id, None):
                self.end(save)
        return results


def _holds_of(connector: OffloadConnector) -> SaveHolds:
    return state_of(connector.connector_worker, OffloadHolds)


_PLANNER_SEAMS = (f"{CONNECTOR}.connector_scheduler", f"{PLANNER}.build_connector_meta(scheduler_output)")
_WORKER_SEAMS = (
    f"{CONNECTOR}.connector_worker",
    *members(WORKER, "worker", "prepare_store_kv(metadata)", "_unsubmitted_store_jobs", "handle_preemptions"),
)
HOOKS = (
    saves.scheduler_hook(CONNECTOR, _follow_allocations, _PLANNER_SEAMS),
    *saves.worker_hooks(CONNECTOR, _holds_of, seams=_WORKER_SEAMS),
)
