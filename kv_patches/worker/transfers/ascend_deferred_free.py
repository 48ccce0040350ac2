"""Symptom: with vllm-ascend's profiling-chunk scheduler, a consumer now and then answers from wrong KV.

Cause: vLLM defers a free until the step that it has counted for the request comes back. This
scheduler has its own `schedule`, which counts no steps, so every free is immediate, and a load can
land in blocks that a step in flight still writes to.

Rule: each step with tokens moves the fence, as it does in vLLM's scheduler.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.runtime import ASCEND, Hook, Patch, defines, mentions, own_class, release, with_arguments
from kv_patches.scheduler.attach import SCHEDULER
from kv_patches.worker.transfers.releases import FREES_AT_ONCE

MODULE = "vllm_ascend.core.scheduler_profiling_chunk"


@with_arguments
def _count_step(
    wrapped: Callable[..., Any], scheduler: Any, scheduler_output: Any, *args: Any, **kwargs: Any
) -> Any:
    if scheduler.defer_block_free and scheduler_output.total_num_scheduled_tokens > 0:
        scheduler.sched_step_seq += 1
    return wrapped(scheduler_output, *args, **kwargs)


def _apply(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(
        own_class(module, "ProfilingChunkScheduler"), "_update_after_schedule", _count_step
    )


PATCH = Patch(
    name="worker.ascend-deferred-free",
    symptom="With the profiling-chunk scheduler, a load lands in blocks that a step still writes to",
    upstream=("https://github.com/vllm-project/vllm/pull/45357",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested("<0.35"),
    not_needed={
        "this build has no profiling-chunk scheduler": ~defines(MODULE) & ~release(ASCEND, ">=0.26,<0.29"),
        "this build's scheduler counts its steps": mentions(
            f"{MODULE}:ProfilingChunkScheduler", "sched_step_seq"
        ),
        "worker.deferred-free covers every scheduler of this vllm": FREES_AT_ONCE,
    },
    hooks=(
        Hook(
            MODULE,
            _apply,
            (
                "ProfilingChunkScheduler._update_after_schedule(scheduler_output)",
                f"{SCHEDULER}.defer_block_free",
                f"{SCHEDULER}.sched_step_seq",
            ),
        ),
    ),
)
