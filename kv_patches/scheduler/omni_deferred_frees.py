"""Symptom: a vllm-omni stage with a KV consumer role loses blocks until it stalls.

Cause: vLLM sets a request's blocks aside while a step that writes to them is in flight, and returns
them when that step's output is in. vllm-omni's schedulers replace `update_from_output`, and leave
that part out.

Rule: each step's output moves the fence, and returns the blocks behind it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.runtime import OMNI, Hook, Patch, defines, mentions, own_class, with_arguments
from kv_patches.scheduler.attach import SCHEDULER

_AUTOREGRESSIVE = "vllm_omni.core.sched.omni_ar_scheduler"
_DRAINS = mentions(f"{_AUTOREGRESSIVE}:OmniARScheduler.update_from_output", "_drain_deferred_frees")


@with_arguments
def _update(
    wrapped: Callable[..., Any], scheduler: Any, scheduler_output: Any, *args: Any, **kwargs: Any
) -> Any:
    if scheduler.defer_block_free and scheduler_output.total_num_scheduled_tokens > 0:
        scheduler.processed_step_seq += 1
        scheduler._drain_deferred_frees()
    return wrapped(scheduler_output, *args, **kwargs)


def _apply(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(own_class(module, "OmniARScheduler"), "update_from_output", _update)


PATCH = Patch(
    name="scheduler.omni-deferred-frees",
    symptom="A vllm-omni stage with a KV consumer role loses blocks until it stalls",
    upstream=("https://github.com/vllm-project/vllm/pull/45357",),
    engine=OMNI,
    offered=">=0.18",
    tested=("0.26.0",),
    not_needed={
        "this vllm defers no frees": ~mentions(SCHEDULER, "defer_block_free")
        & ~defines(f"{SCHEDULER}.deferred_frees"),
        "this build's scheduler drains its deferred frees": _DRAINS,
    },
    hooks=(
        Hook(
            _AUTOREGRESSIVE,
            _apply,
            (
                "OmniARScheduler.update_from_output(scheduler_output, ...)",
                f"{SCHEDULER}.defer_block_free",
                f"{SCHEDULER}.processed_step_seq",
                f"{SCHEDULER}._drain_deferred_frees()",
            ),
        ),
    ),
)
