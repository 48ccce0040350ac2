"""Symptom: with vllm-ascend's balance or profiling-chunk scheduler, a prefill server hands off freed blocks.

Cause: they are copies of `schedule` from before vLLM's fix. They preempt without saying what becomes of
stale output, so a producer keeps it, and they resume a request without waiting for it.

Rule: such output is dropped. `StaleOutputs._fate` has the row.
"""

from kv_patches.runtime import ASCEND, Side
from kv_patches.scheduler import releases
from kv_patches.scheduler.ascend.releases import PREEMPTS_WITHOUT_THE_FIX
from kv_patches.scheduler.general.stale_output import DROPPING_RULES
from kv_patches.scheduler.rules import rule

PATCH = rule(
    name="scheduler.ascend-stale-output",
    symptom="With the balance or profiling-chunk scheduler, a prefill server hands off freed blocks",
    upstream=(releases.STALE_OUTPUT_FIX, releases.KV_DELIVERY_FIX),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.27"),
    not_needed={
        "scheduler.stale-output covers every scheduler of this vllm": ~releases.TRACKS_STALE_OUTPUT,
        "no copy of the scheduler in this build preempts without vLLM's fix": ~PREEMPTS_WITHOUT_THE_FIX,
    },
    needs=("scheduler.runner-state",),
    brings=DROPPING_RULES,
    side=Side.PREFILL,
)
