"""Symptom: with vllm-ascend's balance or profiling-chunk scheduler, the faults that vLLM has fixed are back.

Cause: they are copies of `schedule` from before that fix. They preempt without saying what becomes
of stale output, so a producer keeps it, and they resume a request without waiting for it.

Rule: when a preemption says nothing about stale output, it is dropped. That is safe for any role.
"""

from typing import Any

from kv_patches.runtime import ASCEND, Patch, mentions
from kv_patches.scheduler import upstream
from kv_patches.scheduler.attach import attach, on_every_scheduler, wrap
from kv_patches.scheduler.progress import Progress
from kv_patches.scheduler.tracker import Tracker

_BALANCE, _PROFILING_CHUNK = (
    mentions(module, "_preempt_request") & ~mentions(module, "drop_stale_output")
    for module in (
        "vllm_ascend.patch.platform.patch_balance_schedule",
        "vllm_ascend.core.scheduler_profiling_chunk",
    )
)


class SilentPreemptions:
    SEAMS = (*Progress.SEAMS, "Scheduler._preempt_request(request, timestamp, drop_stale_output)")

    def __init__(self, scheduler: Any) -> None:
        self._tracker = attach(scheduler, Tracker)
        attach(scheduler, Progress)
        wrap(scheduler, "_preempt_request", self._preempt)

    def _preempt(self, preempt: Any, request: Any, timestamp: float, *args: Any, **kwargs: Any) -> Any:
        result = preempt(request, timestamp, *args, **kwargs)
        if not args and "drop_stale_output" not in kwargs:
            self._tracker.drop(request)
        return result


PATCH = Patch(
    name="scheduler.ascend-stale-output",
    symptom="With the balance or profiling-chunk scheduler, a prefill server hands off freed blocks",
    upstream=(upstream.STALE_OUTPUT_FIX, upstream.KV_DELIVERY_FIX),
    engine=ASCEND,
    offered=">=0.26",
    tested=ASCEND.tested(">=0.27"),
    not_needed={
        "scheduler.stale-output covers every scheduler of this vllm": ~upstream.TRACKS_STALE_OUTPUT,
        "no copy of the scheduler in this build preempts without vLLM's fix": ~(_BALANCE | _PROFILING_CHUNK),
    },
    hooks=(on_every_scheduler(SilentPreemptions, *SilentPreemptions.SEAMS),),
)
