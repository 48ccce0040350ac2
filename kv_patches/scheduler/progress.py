"""Symptom: a `kv_both` server under memory pressure is busy for ever and answers nothing.

Cause: with steps overlapping, a failed allocation can preempt every running request before any of
their output is in. If that output is dropped, they all start again, and meet the same end.

Rule: once a preemption has left nothing running, steps do not overlap until some request has made
progress. A step that runs alone has no stale output, so progress comes. Every such livelock passes
through that state, because the request that the policy favours is preempted last.
"""

from typing import Any

from kv_patches.runtime import VLLM, Intervention, Patch
from kv_patches.scheduler import upstream
from kv_patches.scheduler.attach import attach, on_every_scheduler, wrap
from kv_patches.scheduler.tracker import Tracker, empty_step

STALLS = Intervention(
    "overlap_pauses", "Times that steps stopped overlapping so that a request could progress"
)


class Progress:
    SEAMS = (
        *Tracker.SEAMS,
        "Scheduler._preempt_request(request, ...)",
        "Scheduler.running",
        "Scheduler.max_num_scheduled_tokens",
    )

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._flight = attach(scheduler, Tracker).flight
        self._emptied = False
        self._one_at_a_time = False
        wrap(scheduler, "_preempt_request", self._preempt)
        wrap(scheduler, "schedule", self._schedule)
        wrap(scheduler, "update_from_output", self._update)

    def _preempt(self, preempt: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._emptied = not self._scheduler.running and self._flight.carries(request.request_id)
        return preempt(request, *args, **kwargs)

    def _schedule(self, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        if self._one_at_a_time and self._flight.steps:
            return empty_step(self._scheduler, schedule, *args, **kwargs)
        # A cache reset preempts everything too, but between steps, and only once.
        self._emptied = False
        batch = schedule(*args, **kwargs)
        if self._emptied:
            self._one_at_a_time = True
            STALLS.record(
                "every running request was preempted, so steps run one at a time until one progresses"
            )
        return batch

    def _update(self, update: Any, *args: Any, **kwargs: Any) -> Any:
        results = update(*args, **kwargs)
        if self._one_at_a_time:
            outputs = (output for result in results.values() for output in result.outputs)
            # A pooling request ends without a token.
            self._one_at_a_time = not any(output.new_token_ids or output.finished for output in outputs)
        return results


PATCH = Patch(
    name="scheduler.kv-both-livelock",
    symptom="Under memory pressure, a kv_both server's requests preempt each other for ever",
    upstream=(upstream.KV_DELIVERY_FIX, "https://github.com/vllm-project/vllm/issues/49675"),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.27,<0.30"),
    not_needed={
        "scheduler.kv-delivery brings the same rule to this build": ~upstream.HONOURS_KV_DELIVERY,
        "this build's consumers preempt no request that is in flight": upstream.SPARES_BLOCKS_IN_FLIGHT,
    },
    hooks=(on_every_scheduler(Progress, *Progress.SEAMS),),
)
