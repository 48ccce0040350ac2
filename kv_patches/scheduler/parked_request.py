"""Symptom: a decode server hangs with one request preempted and one whose KV has arrived.

Cause: a preempted request that waits for its stale output is parked in `skipped_waiting`, where
async loads wait too. It can end up ahead of a load that holds the very blocks it needs, and the
scheduler stops at the first request that does not fit.

Rule: a request without blocks never blocks one that holds some. After each pass, parked requests
go back to the head of `waiting`, which is served after `skipped_waiting`.
"""

from typing import Any

from kv_patches.runtime import VLLM, Patch
from kv_patches.scheduler import upstream
from kv_patches.scheduler.attach import attach, on_every_scheduler, wrap
from kv_patches.scheduler.tracker import Tracker


class Parking:
    SEAMS = (
        *Tracker.SEAMS,
        "Scheduler._preempt_request(request, ...)",
        "Scheduler.waiting",
        "Scheduler.skipped_waiting",
        "vllm.v1.core.sched.request_queue:RequestQueue.prepend_request(request)",
        "vllm.v1.core.sched.request_queue:RequestQueue.remove_requests(requests)",
    )

    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.request import RequestStatus

        self._scheduler = scheduler
        self._flight = attach(scheduler, Tracker).flight
        self._status = RequestStatus.PREEMPTED
        self._preempted: set[Any] = set()
        wrap(scheduler, "_preempt_request", self._preempt)
        wrap(scheduler, "schedule", self._schedule)

    def _preempt(self, preempt: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._preempted.add(request)
        return preempt(request, *args, **kwargs)

    def _schedule(self, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        batch = schedule(*args, **kwargs)
        if self._preempted:
            self._unpark()
        return batch

    def _unpark(self) -> None:
        scheduler = self._scheduler
        blockless = {r for r in self._preempted if r.status == self._status and not r.num_computed_tokens}
        if parked := [request for request in scheduler.skipped_waiting if request in blockless]:
            scheduler.skipped_waiting.remove_requests(parked)
            for request in reversed(parked):
                scheduler.waiting.prepend_request(request)
        self._preempted = {request for request in blockless if self._flight.carries(request.request_id)}


PATCH = Patch(
    name="scheduler.parked-request",
    symptom="A decode server hangs: a preempted request waits for blocks that a finished load holds",
    upstream=(upstream.STALE_OUTPUT_FIX,),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.27,<0.30"),
    not_needed={
        "only this package parks requests here, and it keeps them in order": ~upstream.TRACKS_STALE_OUTPUT,
        "this build's consumers preempt no request that is in flight": upstream.SPARES_BLOCKS_IN_FLIGHT,
    },
    hooks=(on_every_scheduler(Parking, *Parking.SEAMS),),
)
