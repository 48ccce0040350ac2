"""Keeps a step's output back until the draft model has written that step's KV, as vLLM 0.36 does.

The V2 runner starts to copy its output before the draft model runs. So the scheduler can hand off a finished
request's blocks, or give them to a load, while the device still writes to them.
"""

from typing import Any

from kv_patches.ranks import releases
from kv_patches.runtime import Inner

SEAMS = (
    *("speculator", "is_last_pp_rank", "main_stream", "output_copy_stream", "vllm_config"),
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.copy_event",
)


def has_drafts_and_transfers(runner: Any) -> bool:
    has_drafts = runner.is_last_pp_rank and runner.speculator is not None
    return has_drafts and runner.vllm_config.kv_transfer_config is not None


def sample_tokens(sample: Inner[Any], runner: Any, grammar_output: object) -> Any:
    output = sample(grammar_output)
    if releases.is_being_copied(output):
        runner.output_copy_stream.wait_stream(runner.main_stream)
        output.copy_event.record(runner.output_copy_stream)
    elif output is not None:
        runner.main_stream.synchronize()
    return output
