"""Symptom: a streaming-input session hangs, loses its context, or gets a token from its last turn.

Cause: the next turn starts from `num_computed_tokens`. A preemption sets that to zero, so a stale
token that ends the turn wipes the context. And a turn that ends on a stop token leaves a step in
flight, which that count includes and whose token arrives in the next turn.

Rule: a session's output in flight is dropped when it is preempted, and when its turn ends.
"""

from typing import Any

from kv_patches.runtime import VLLM, Patch, mentions
from kv_patches.scheduler import upstream
from kv_patches.scheduler.attach import REQUEST, SCHEDULER, attach, on_every_scheduler, wrap
from kv_patches.scheduler.progress import Progress
from kv_patches.scheduler.tracker import Tracker


class Sessions:
    SEAMS = (
        *Progress.SEAMS,
        "Scheduler._handle_stopped_request(request)",
        f"{REQUEST}.resumable",
        f"{REQUEST}.num_computed_tokens",
    )

    def __init__(self, scheduler: Any) -> None:
        self._tracker = attach(scheduler, Tracker)
        attach(scheduler, Progress)
        wrap(scheduler, "_preempt_request", self._preempt)
        wrap(scheduler, "_handle_stopped_request", self._end_turn)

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
        return handle_stop(request, *args, **kwargs)


PATCH = Patch(
    name="scheduler.streaming-input",
    symptom="A streaming-input session hangs or loses its context after a preemption or a stop token",
    upstream=(upstream.STALE_OUTPUT_FIX,),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.35"),
    not_needed={
        "this build drops a finished turn's output, and keeps a preempted session's context": (
            mentions(f"{SCHEDULER}._handle_stopped_request", "drop_stale_output")
            & mentions(f"{SCHEDULER}._update_request_as_session", "keep_end")
        )
    },
    hooks=(on_every_scheduler(Sessions, *Sessions.SEAMS),),
)
