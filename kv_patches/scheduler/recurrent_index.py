"""Has the V1 runner forget where a request's recurrent state lies, when the request arrives as a new one.

With prefix caching, the runner keeps the index of each request's state block. It forgets that only if a step
that runs some request names the request as finished, preempted or resumed. A session that starts again, a
request that resumes as new and one that reuses an id would read their state from the old place.

It is a hook for the patches that open those ways, and lands once however many have it.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from kv_patches.engine.protocols import Result, SchedulerOutput
from kv_patches.runtime import Hook, members, own_class, wrap
from kv_patches.scheduler import releases


class _RecurrentRunner(Protocol):
    mamba_state_idx: dict[str, int]


def _update_states(
    update: Callable[[SchedulerOutput], Result], runner: _RecurrentRunner, scheduler_output: SchedulerOutput
) -> Result:
    for new in scheduler_output.scheduled_new_reqs:
        runner.mamba_state_idx.pop(new.req_id, None)
    return update(scheduler_output)


@functools.cache
def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "GPUModelRunner"), "_update_states", _update_states)


HOOK = Hook(
    "vllm.v1.worker.gpu_model_runner",
    _apply,
    members("GPUModelRunner", "_update_states(scheduler_output)", "mamba_state_idx"),
    when=releases.HAS_V1_RUNNER,
)
