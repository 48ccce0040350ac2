"""Symptom: under memory pressure, an abort kills vllm-ascend's batch-job-aware scheduler.

Cause: its queue remembers the request that it offered last. If that request finds no room and is
then aborted, the queue offers it again.

Rule: a request that leaves the queue is no longer its head.
"""

from typing import Any

from kv_patches.engine.protocols import Request
from kv_patches.runtime import ASCEND, Inner, Message, Patch, defines, mentions
from kv_patches.scheduler.ascend.releases import JOB_MODULE, JOB_QUEUE


def forget_removed_head(remove: Inner[None], queue: Any, request: Request) -> None:
    if queue._peeked is request:
        queue._peeked = None
    return remove(request)


PATCH = Patch(
    name="scheduler.ascend-job-queue",
    symptom="An abort under memory pressure kills an engine that runs the batch-job-aware scheduler",
    upstream=(
        "https://github.com/vllm-project/vllm-ascend/blob/main/vllm_ascend/core/batch_job_aware_scheduler.py",
    ),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.26,<0.35"),
    not_needed={
        "this build has no batch-job-aware scheduler": ~defines(JOB_MODULE)
        & ~mentions("vllm_ascend.ascend_config", "batch_job_sched_config"),
        "this build's queue forgets a removed request": mentions(f"{JOB_QUEUE}.remove_request", "_peeked"),
    },
    messages=(Message("RuntimeError: Invalid request status: FINISHED_ABORTED", is_common=True),),
    cause="The batch-job-aware queue kept an aborted request at its head, and the scheduler tried to run it",
)
