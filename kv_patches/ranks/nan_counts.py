"""Gives each request the count of NaNs in its own logits. It belongs to `worker.nan-logits`.

In a step with drafts a request has several rows of logits. Both runners give request i the count of row i,
which may be another request's. A request gets the largest count among the rows that it has sampled from,
since nothing is kept of those after a rejected draft.
"""

from typing import Any

from kv_patches.runtime import Inner

VARIABLE = "vllm.envs:VLLM_COMPUTE_NANS_IN_LOGITS"


def are_counted(*_: object) -> bool:
    from vllm import envs

    return bool(envs.VLLM_COMPUTE_NANS_IN_LOGITS)


def _worst_rows(counts: Any, first_rows: Any, num_sampled: Any, most_sampled: int) -> Any:
    """Each request's row. It does not wait for the device."""
    import torch

    offsets = torch.arange(most_sampled, device=counts.device).minimum(
        (num_sampled[:, None] - 1).clamp(min=0)
    )
    rows = (first_rows[:, None] + offsets).clamp(max=len(counts) - 1)
    return rows.gather(1, counts[rows].argmax(1, keepdim=True)).squeeze(1)


class V1Counts:
    """The V1 runner counts in `_bookkeeping_sync`, and has no other use for the logits there."""

    def __init__(self, runner: object) -> None:
        self._drafts: Any = None

    def sample(self, sample: Inner[Any], logits: Any, spec_decode_metadata: Any) -> Any:
        self._drafts = spec_decode_metadata
        return sample(logits, spec_decode_metadata)

    def count(self, count: Inner[Any], scheduler_output: object, sampler_output: Any, logits: Any) -> Any:
        drafts, self._drafts = self._drafts, None
        if drafts is not None:
            tokens, first_rows = sampler_output.sampled_token_ids, drafts.cu_num_sampled_tokens.roll(1)
            first_rows[:1] = 0
            logits = logits[
                _worst_rows(logits.isnan().sum(-1), first_rows, (tokens >= 0).sum(1), tokens.shape[1])
            ]
        return count(scheduler_output, sampler_output, logits)


def sample_on_v2(sample: Inner[Any], runner: object, hidden_states: object, input_batch: Any) -> Any:
    output, num_sampled, *_ = result = sample(hidden_states, input_batch)
    counts, first_rows = output.num_nans, input_batch.cu_num_logits[: input_batch.num_reqs]
    if counts is not None and len(counts) > len(first_rows):
        output.num_nans = counts[
            _worst_rows(counts, first_rows, num_sampled, output.sampled_token_ids.shape[1])
        ]
    return result
