"""Symptom: after a preemption or a cache reset, a stream repeats or skips tokens, or the engine dies.

Cause: with async scheduling or pipeline parallelism, a request can be preempted while steps that
include it are still running. The scheduler then applies their output, which is stale, to counters
that it has reset, or resumes the request and samples the same position twice.

Rules:
1. Stale output is kept: its tokens reach the client once and in order. It leaves the counters at
   zero, and the request does not resume until all of it is in.
2. It is dropped after `reset_prefix_cache(reset_running_requests=True)`, since a reset marks new
   weights. `kv_delivery` and `streaming_input` drop it for their own reasons.
"""

import copy
from typing import Any

from kv_patches.runtime import VLLM, Intervention, Patch
from kv_patches.scheduler import upstream
from kv_patches.scheduler.attach import attach, on_every_scheduler, wrap
from kv_patches.scheduler.flight import Fate
from kv_patches.scheduler.parked_request import Parking
from kv_patches.scheduler.tracker import Tracker

KEPT = Intervention("stale_outputs_kept", "Stale outputs that were delivered after a preemption")


class StaleOutput:
    SEAMS = (
        *Parking.SEAMS,
        "Scheduler._preempt_request(request, ...)",
        "Scheduler._is_blocked_waiting_status(status)",
        "Scheduler._try_promote_blocked_waiting_request(request)",
        "Scheduler.reset_prefix_cache(reset_running_requests, ...)",
        "Scheduler.update_draft_token_ids(draft_token_ids)",
        "vllm.v1.core.sched.async_scheduler:AsyncScheduler",
        "vllm.v1.core.sched.output:SchedulerOutput.scheduled_spec_decode_tokens",
        "vllm.v1.outputs:ModelRunnerOutput.req_id_to_index",
        "vllm.v1.request:Request.resumable",
    )

    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.request import RequestStatus

        self._scheduler = scheduler
        self._tracker = attach(scheduler, Tracker)
        self._flight = self._tracker.flight
        self._preempted = RequestStatus.PREEMPTED
        self._is_async = any(cls.__name__ == "AsyncScheduler" for cls in type(scheduler).__mro__)
        self._just_landed: dict[str, Fate] = {}
        attach(scheduler, Parking)
        wrap(scheduler, "_preempt_request", self._preempt)
        wrap(scheduler, "reset_prefix_cache", self._reset)
        wrap(scheduler, "_is_blocked_waiting_status", self._may_be_blocked)
        wrap(scheduler, "_try_promote_blocked_waiting_request", self._may_resume)
        wrap(scheduler, "update_from_output", self._update)
        wrap(scheduler, "update_draft_token_ids", self._take_drafts)

    def _preempt(self, preempt: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = preempt(request, *args, **kwargs)
        # vllm-ascend's backport says in this argument that it wants the output dropped.
        if request.resumable or kwargs.get("drop_stale_output"):
            self._tracker.drop(request)
        else:
            self._tracker.keep(request)
        return result

    def _reset(self, reset: Any, reset_running_requests: bool = False, *args: Any, **kwargs: Any) -> Any:
        running = list(self._scheduler.running)
        try:
            return reset(reset_running_requests, *args, **kwargs)
        finally:  # A reset that raises has preempted them all the same.
            if reset_running_requests:
                for request_id in self._flight.kept():
                    self._flight.mark(request_id, Fate.DROP)
                for request in running:
                    if vars(request).get("discard_latest_async_tokens"):  # 0.18's own way to skip
                        request.discard_latest_async_tokens = False

    def _may_be_blocked(self, is_blocked: Any, status: Any) -> bool:
        return (self._flight.has_stale and status == self._preempted) or is_blocked(status)

    def _may_resume(self, promote: Any, request: Any) -> bool:
        if request.status == self._preempted:
            return not self._flight.awaits(request.request_id)
        return promote(request)

    def _update(
        self, update: Any, scheduler_output: Any, model_runner_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step = self._flight.find(scheduler_output) if self._flight.has_stale else None
        self._just_landed = step.fates if step else {}
        if not self._just_landed:
            return update(scheduler_output, model_runner_output, *args, **kwargs)

        requests = self._scheduler.requests
        kept = [
            requests[name]
            for name, fate in self._just_landed.items()
            if fate is Fate.KEEP and name in requests
        ]
        kept = [request for request in kept if not request.is_finished()]
        for request in kept:
            KEPT.record("delivered the stale output of preempted request %r", request.request_id)
            request.num_output_placeholders = self._loan(
                request.request_id, scheduler_output, model_runner_output
            )
        results = update(scheduler_output, model_runner_output, *args, **kwargs)
        for request in kept:
            request.num_output_placeholders = 0
            request.spec_token_ids = []
        if finished := [request for request in kept if request.is_finished()]:
            self._scheduler.skipped_waiting.remove_requests(finished)
        return results

    def _loan(self, request_id: str, batch: Any, output: Any) -> int:
        """The placeholders that a kept output needs for the length of one update.

        The update takes back one for each rejected draft and, if async, one for each token. What is
        left must be the number of new tokens: with nothing computed, that is how far back the
        structured-output manager looks for the end of reasoning.
        """
        sampled = output.sampled_token_ids
        new = len(sampled[output.req_id_to_index[request_id]]) if sampled else 0
        drafts = len(batch.scheduled_spec_decode_tokens.get(request_id, ()))
        rejected = drafts + 1 - new if drafts and new else 0
        return rejected + new * self._is_async + new

    def _take_drafts(self, take: Any, draft_token_ids: Any) -> Any:
        """Drafts that follow a stale output would be scheduled with no token before them."""
        if self._just_landed:
            pairs = zip(draft_token_ids.req_ids, draft_token_ids.draft_token_ids, strict=True)
            fresh = {name: drafts for name, drafts in pairs if name not in self._just_landed}
            draft_token_ids = copy.copy(draft_token_ids)
            draft_token_ids.req_ids, draft_token_ids.draft_token_ids = list(fresh), list(fresh.values())
        return take(draft_token_ids)


PATCH = Patch(
    name="scheduler.stale-output",
    symptom="After a preemption or a cache reset, a stream repeats or skips tokens, or the engine dies",
    upstream=(upstream.STALE_OUTPUT_FIX, "https://github.com/vllm-project/vllm-ascend/pull/14723"),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.27"),
    not_needed={"this build tracks stale output itself": upstream.TRACKS_STALE_OUTPUT},
    hooks=(on_every_scheduler(StaleOutput, *StaleOutput.SEAMS),),
    messages=("assert request.num_output_placeholders >= 0",),
)
