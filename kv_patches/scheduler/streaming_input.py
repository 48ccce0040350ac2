"""Symptom: a streaming-input session hangs, loses its context, or gets a token from its last turn.

Cause: the next turn starts from `num_computed_tokens`. A preemption sets that to zero, so a stale
token that ends the turn wipes the context. And a turn that ends on a stop token leaves a step in
flight, which that count includes and whose token arrives in the next turn.

Rules:
1. A session's output in flight is dropped when it is preempted, and when its turn ends.
2. Between turns a session holds its blocks and queues behind requests that may need them. When
   nothing can run, it gives them up, and computes its context again.
"""

from typing import Any
from weakref import WeakSet

from kv_patches.runtime import VLLM, Patch, mentions
from kv_patches.scheduler import upstream
from kv_patches.scheduler.attach import REQUEST, SCHEDULER, attach, on_every_scheduler, wrap
from kv_patches.scheduler.progress import Progress
from kv_patches.scheduler.tracker import Tracker


class Sessions:
    SEAMS = (
        *Tracker.SEAMS,
        *Progress.SEAMS,
        "Scheduler._preempt_request(request, ...)",
        "Scheduler._handle_stopped_request(request)",
        "vllm.v1.core.kv_cache_manager:KVCacheManager.free(request)",
        f"{REQUEST}.resumable",
        f"{REQUEST}.num_computed_tokens",
    )

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._tracker = attach(scheduler, Tracker)
        self._sessions: WeakSet[Any] = WeakSet()
        attach(scheduler, Progress)
        wrap(scheduler, "_preempt_request", self._preempt)
        wrap(scheduler, "_handle_stopped_request", self._end_turn)
        wrap(scheduler, "schedule", self._schedule)

    def _preempt(self, preempt: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = preempt(request, *args, **kwargs)
        if request.resumable:
            self._tracker.drop(request)
        return result

    def _end_turn(self, handle_stop: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.resumable and request.num_output_tokens:
            # Every token of the turn has been computed, but for the one that ended it.
            request.num_computed_tokens = min(request.num_computed_tokens, request.num_tokens - 1)
            self._tracker.drop(request)
            self._sessions.add(request)
        return handle_stop(request, *args, **kwargs)

    def _schedule(self, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler = self._scheduler
        idle = not (scheduler.running or self._tracker.flight.steps)
        batch = schedule(*args, **kwargs)
        # A vllm-omni stage that is fed in chunks idles between them, and cannot compute them again.
        if idle and not batch.num_scheduled_tokens and not vars(scheduler).get("chunk_transfer_adapter"):
            for session in self._sessions:
                if session.status.name == "WAITING" and session.num_computed_tokens:
                    scheduler.kv_cache_manager.free(session)
                    session.num_computed_tokens = 0
        return batch


PATCH = Patch(
    name="scheduler.streaming-input",
    symptom="A streaming-input session hangs or loses its context after a preemption or a stop token",
    upstream=(upstream.STALE_OUTPUT_FIX,),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.32"),
    not_needed={
        "this build drops a finished turn's output itself": mentions(
            f"{SCHEDULER}._handle_stopped_request", "drop_stale_output"
        )
    },
    hooks=(on_every_scheduler(Sessions, *Sessions.SEAMS),),
)
