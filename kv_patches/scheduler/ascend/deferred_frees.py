"""Symptom: with the profiling-chunk scheduler, a load lands in blocks that a step still writes to.

Cause: from 0.24, vLLM defers a consumer's frees until the steps in flight are back, and counts steps for
that. This scheduler counts no step that it plans, so every free is immediate.

Rule: it counts them.
"""

from typing import Any

from kv_patches.engine.protocols import Result, SchedulerOutput
from kv_patches.runtime import ASCEND, Inner, Patch, Side, activity, defines, mentions, release
from kv_patches.scheduler import releases
from kv_patches.scheduler.ascend.releases import PROFILING_CHUNK_MODULE


def count_planned_step(inner: Inner[Result], scheduler: Any, scheduler_output: SchedulerOutput) -> Result:
    if scheduler.defer_block_free and scheduler_output.total_num_scheduled_tokens > 0:
        scheduler.sched_step_seq += 1
    return inner(scheduler_output)


PATCH = Patch(
    name="worker.ascend-deferred-free",
    symptom="With the profiling-chunk scheduler, a load lands in blocks that a step still writes to",
    upstream=(releases.DEFERRED_FREE_FIX,),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.26,<0.35"),
    not_needed={
        "this build has no profiling-chunk scheduler": ~defines(PROFILING_CHUNK_MODULE)
        & ~release(ASCEND, ">=0.26,<0.29"),
        "this build's scheduler counts its steps": mentions(
            f"{PROFILING_CHUNK_MODULE}:ProfilingChunkScheduler", "sched_step_seq"
        ),
        "worker.deferred-free covers every scheduler of this vllm": releases.FREES_AT_ONCE,
    },
    needs=("worker.preemption-storm",),
    side=Side.DECODE,
    active_if=activity.is_consumer,
)
