"""Keeps a finished request's state apart from a new request that has its id.

The connector keeps that state until the request's saves have ended, which can be after the scheduler has
let the id go. So the state moves to a name of its own, and a save that was not yet planned is left out.
"""

import copy

from kv_patches.connectors.offloading import releases
from kv_patches.connectors.offloading.protocols import OffloadPlanner
from kv_patches.engine.protocols import Request, Result, Scheduler, SchedulerOutput
from kv_patches.runtime import Inner, state_of


def follow(planner: OffloadPlanner, scheduler: Scheduler) -> None:
    followed(scheduler).append(planner)


def followed(scheduler: Scheduler) -> list[OffloadPlanner]:
    return state_of(scheduler, _planners)


def _planners(scheduler: Scheduler) -> list[OffloadPlanner]:
    return []


def add(inner: Inner[Result], scheduler: Scheduler, request: Request) -> Result:
    for planner in followed(scheduler):
        if request.request_id in planner._req_status and request.request_id not in scheduler.requests:
            _set_aside(planner, request.request_id)
    return inner(request)


def _set_aside(planner: OffloadPlanner, request_id: str) -> None:
    old = releases.forget(planner, request_id)
    if releases.owes_finish(old):
        old.finished_signaled = True
        planner.manager.on_request_finished(releases.context_of(old))
    if old.transfer_jobs:
        planner._req_status[name := f"{request_id}\0{min(old.transfer_jobs)}"] = old
        for job_id in old.transfer_jobs:
            releases.open_jobs(planner)[job_id].req_id = name


def hide_finishes(build: Inner[Result], planner: OffloadPlanner, scheduler_output: SchedulerOutput) -> Result:
    """Hides the old request's finish from the connector, which would take it for the new one's."""
    step, states = scheduler_output, planner._req_status
    if live := {
        name for name in step.finished_req_ids if name in states and not states[name].req.is_finished()
    }:
        step = copy.copy(step)
        step.finished_req_ids = scheduler_output.finished_req_ids - live
    return build(step)
