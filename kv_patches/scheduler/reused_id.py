"""Symptom: a request's answer starts with a token that was sampled for another.

Cause: the scheduler matches output to requests by id. When a request ends with a step in flight and
a new one takes its id, the newcomer gets that step's output. It takes ids that repeat, as with
VLLM_DISABLE_REQUEST_ID_RANDOMIZATION=1.

Rule: output belongs to a request, not to its id.
"""

from typing import Any

from kv_patches.runtime import VLLM, Patch
from kv_patches.scheduler import upstream
from kv_patches.scheduler.attach import attach, on_every_scheduler, wrap
from kv_patches.scheduler.flight import Fate
from kv_patches.scheduler.tracker import Tracker


class ReusedIds:
    SEAMS = (*Tracker.SEAMS, "Scheduler.add_request(request)", "Scheduler.finished_req_ids_dict")

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._flight = attach(scheduler, Tracker).flight
        wrap(scheduler, "add_request", self._add)

    def _add(self, add: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        # An id that the scheduler knows is the next chunk of a streaming session.
        if request.request_id not in self._scheduler.requests:
            self._flight.mark(request.request_id, Fate.ORPHAN)
            # vllm-omni turns a notice that an id has finished into an abort of whoever has it.
            if notices := self._scheduler.finished_req_ids_dict:
                notices.get(request.client_index, set()).discard(request.request_id)
        return add(request, *args, **kwargs)


PATCH = Patch(
    name="scheduler.reused-id",
    symptom="A request that reuses the id of one that just ended gets that one's last token",
    upstream=(upstream.STALE_OUTPUT_FIX,),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(on_every_scheduler(ReusedIds, *ReusedIds.SEAMS),),
)
