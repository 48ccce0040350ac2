"""Symptom: under memory pressure, an abort kills an engine that runs vllm-ascend's batch-job-aware scheduler.

Cause: its queue remembers the request that it offered last. If that request finds no room and is
then aborted, the queue offers it again.

Rule: a request that leaves the queue is no longer its head.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.runtime import ASCEND, Hook, Patch, defines, mentions, own_class, with_arguments

_MODULE = "vllm_ascend.core.batch_job_aware_scheduler"
_QUEUE = "BatchJobAwareRequestQueue"


@with_arguments
def _remove(wrapped: Callable[..., Any], queue: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if queue._peeked is request:
        queue._peeked = None
    return wrapped(request, *args, **kwargs)


def _apply(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(own_class(module, _QUEUE), "remove_request", _remove)


PATCH = Patch(
    name="scheduler.ascend-job-queue",
    symptom="An abort under memory pressure kills an engine that runs the batch-job-aware scheduler",
    upstream=(
        "https://github.com/vllm-project/vllm-ascend/blob/main/vllm_ascend/core/batch_job_aware_scheduler.py",
    ),
    engine=ASCEND,
    offered=">=0.26",
    tested=ASCEND.tested("<0.35"),
    not_needed={
        "this build has no batch-job-aware scheduler": ~defines(_MODULE)
        & ~mentions("vllm_ascend.ascend_config", "batch_job_sched_config"),
        "this build's queue forgets a removed request": mentions(
            f"{_MODULE}:{_QUEUE}.remove_request", "_peeked"
        ),
    },
    hooks=(Hook(_MODULE, _apply, (f"{_QUEUE}.remove_request(request)", f"{_QUEUE}._peeked")),),
    messages=("RuntimeError: Invalid request status: FINISHED_ABORTED",),
)
