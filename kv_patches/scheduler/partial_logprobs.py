"""Keeps the prompt logprobs of a prefill's earlier chunks with their request, on the V1 runner up to 0.20.

That runner keeps them in its batch, which forgets a request that sits out a step. The client would get
uninitialised memory for those chunks.
"""

from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Protocol

from kv_patches.engine.protocols import Result
from kv_patches.runtime import Hook, defines, members, own_class, wrap

_KEPT = "kv_patches_partial_logprobs"


class _BatchWithLogprobs(Protocol):
    in_progress_prompt_logprobs_cpu: dict[str, object]


class _LogprobsRunner(Protocol):
    input_batch: _BatchWithLogprobs
    num_prompt_logprobs: Collection[str]
    requests: Mapping[str, object]


def _lend_to_the_batch(compute: Callable[[], Result], runner: _LogprobsRunner) -> Result:
    in_batch = runner.input_batch.in_progress_prompt_logprobs_cpu
    for request_id in runner.num_prompt_logprobs:
        if kept := vars(runner.requests[request_id]).pop(_KEPT, None):
            in_batch[request_id] = kept
    result = compute()
    while in_batch:
        request_id, logprobs = in_batch.popitem()
        setattr(runner.requests[request_id], _KEPT, logprobs)
    return result


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "GPUModelRunner"), "_get_prompt_logprobs_dict", _lend_to_the_batch)


HOOK = Hook(
    "vllm.v1.worker.gpu_model_runner",
    _apply,
    members(
        "GPUModelRunner", "_get_prompt_logprobs_dict(...)", "input_batch", "num_prompt_logprobs", "requests"
    ),
    when=defines("vllm.v1.worker.gpu_input_batch:InputBatch.in_progress_prompt_logprobs_cpu"),
)
