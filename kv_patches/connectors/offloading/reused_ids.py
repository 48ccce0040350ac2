"""Keeps a finished request's state apart from a new request that has its id.

The connector keeps that state until the request's saves have ended, which can be after the scheduler has
let the id go. So the state moves to a name of its own, and a save that was not yet planned is left out.
"""

import copy
from collections.abc import Callable

from kv_patches.connectors.offloading import engine
from kv_patches.connectors.offloading.engine import BY_REQUEST, CONNECTOR, PLANNER, STATES, OffloadConnector
from kv_patches.engine.protocols import Request, Result, Scheduler, SchedulerOutput
from kv_patches.runtime import defines, members, wrap
from kv_patches.scheduler import releases
from kv_patches.transfer import saves


class ReusedOffloadIds:
    def __init__(self, scheduler: Scheduler, connector: OffloadConnector) -> None:
        self._scheduler, self._planner = scheduler, connector.connector_scheduler
        wrap(scheduler, "add_request", self._add)
        wrap(self._planner, "build_connector_meta", self._build)

    def _add(self, add: Callable[[Request], Result], request: Request) -> Result:
        states = self._planner._req_status
        if request.request_id in states and request.request_id not in self._scheduler.requests:
            old = states.pop(request.request_id)
            if not getattr(old, "finished_signaled", True):  # from 0.27
                old.finished_signaled = True
                self._planner.manager.on_request_finished(old.req_context)
            if old.transfer_jobs:
                states[name := f"{request.request_id}\0{min(old.transfer_jobs)}"] = old
                for job_id in old.transfer_jobs:
                    engine.open_jobs(self._planner)[job_id].req_id = name
        return add(request)

    def _build(self, build: Callable[[SchedulerOutput], Result], scheduler_output: SchedulerOutput) -> Result:
        """Hides the old request's finish from the connector, which would take it for the new one's."""
        if not scheduler_output.finished_req_ids:
            return build(scheduler_output)
        step, states = scheduler_output, self._planner._req_status
        if live := {
            name for name in step.finished_req_ids if name in states and not states[name].req.is_finished()
        }:
            step = copy.copy(step)
            step.finished_req_ids = scheduler_output.finished_req_ids - live
        return build(step)


_SEAMS = (
    *engine.STATE_SEAMS,
    engine.JOBS_SEAM,
    "Scheduler.add_request(request)",
    f"{PLANNER}.build_connector_meta(scheduler_output)",
    *members(f"{STATES}:RequestOffloadState", "transfer_jobs", "req_context"),
    f"{STATES}:TransferJobStatus.req_id",
    f"{releases.OUTPUT}:SchedulerOutput.finished_req_ids",
)
_DRAINS_REQUESTS = defines(f"{PLANNER}._draining_req_ids")
"""From 0.36 more of a finished request's state goes by its id, and this rule does not cover that."""

HOOKS = (
    saves.scheduler_hook(CONNECTOR, ReusedOffloadIds, _SEAMS, when=~BY_REQUEST & ~_DRAINS_REQUESTS),
    releases.expects(
        f"{STATES}:OffloadingManager.on_request_finished",
        where=defines(f"{STATES}:RequestOffloadState.finished_signaled"),
    ),
)
