"""Symptom: a vllm-omni stage with a KV consumer role loses blocks until it stalls.

Cause: from 0.24, vLLM defers a consumer's frees until the steps in flight are back, and counts steps for
that. vllm-omni's scheduler counts no step that comes back, so no deferred block ever returns.

Rule: it counts them.
"""

from typing import Any

from kv_patches.engine.addresses import SCHEDULER
from kv_patches.engine.protocols import Result, SchedulerOutput
from kv_patches.runtime import OMNI, Inner, Patch, activity, mentions
from kv_patches.scheduler import releases


def count_landed_step(inner: Inner[Result], scheduler: Any, scheduler_output: SchedulerOutput) -> Result:
    if scheduler.defer_block_free and scheduler_output.total_num_scheduled_tokens > 0:
        scheduler.processed_step_seq += 1
        scheduler._drain_deferred_frees()
    return inner(scheduler_output)


PATCH = Patch(
    name="scheduler.omni-deferred-frees",
    symptom="A vllm-omni stage with a KV consumer role loses blocks until it stalls",
    upstream=(releases.DEFERRED_FREE_FIX,),
    engine=OMNI,
    offered=">=0.18",
    tested=("0.26.0",),
    not_needed={
        "this vllm defers no frees": ~mentions(SCHEDULER, "defer_block_free") & ~releases.DEFERS_FREES,
        "this build's scheduler drains its deferred frees": mentions(
            f"{releases.OMNI_SCHEDULER}.update_from_output", "_drain_deferred_frees"
        ),
    },
    active_if=activity.is_consumer,
)
