"""Keeps the prompt logprobs of a prefill's earlier chunks with their request, on the V1 runner up to 0.20.

That runner keeps them in its batch, which forgets a request that sits out a step. The client would get
uninitialised memory for those chunks.
"""

from typing import Any

from kv_patches.engine.added_fields import PARTIAL_LOGPROBS
from kv_patches.engine.protocols import Result
from kv_patches.runtime import Inner

SEAMS = ("input_batch", "num_prompt_logprobs", "requests")


def lend_to_the_batch(compute: Inner[Result], runner: Any) -> Result:
    in_batch = runner.input_batch.in_progress_prompt_logprobs_cpu
    for request_id in runner.num_prompt_logprobs:
        if kept := vars(runner.requests[request_id]).pop(PARTIAL_LOGPROBS, None):
            in_batch[request_id] = kept
    result = compute()
    while in_batch:
        request_id, logprobs = in_batch.popitem()
        setattr(runner.requests[request_id], PARTIAL_LOGPROBS, logprobs)
    return result
