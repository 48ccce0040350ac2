"""The draft model's forward pass, in the place where each runner calls EAGLE's."""

from typing import Any

import torch

from kv_patches.verify.harness.server import model
from kv_patches.verify.harness.server.device import do_nothing


def _propose(hidden_states: Any, last_indices: Any, tokens: Any, count: int) -> torch.Tensor:
    rows = zip(hidden_states[last_indices.long()].tolist(), tokens.flatten().tolist(), strict=True)
    return torch.tensor([list(model.drafts(last, token, count)) for last, token in rows])


def script_v1(drafter: Any) -> None:
    """The proposer's own handling of rejected tokens stays."""

    def propose(
        target_hidden_states: Any,
        next_token_ids: Any,
        token_indices_to_sample: Any,
        common_attn_metadata: Any,
        **others: object,
    ) -> torch.Tensor:
        last = token_indices_to_sample
        if last is None:
            last = common_attn_metadata.query_start_loc[1:] - 1
        return _propose(target_hidden_states, last, next_token_ids, drafter.num_speculative_tokens)

    left_out = ("load_model", "initialize_attn_backend", "initialize_cudagraph_keys", "dummy_run")
    vars(drafter).update(
        dict.fromkeys(left_out, do_nothing), propose=propose, _propose=propose, kv_cache_gid=0
    )


class Speculator:
    """The V2 runner's."""

    supports_mm_inputs = False
    draft_logits = model = None
    load_model = set_attn = init_cudagraph_manager = add_request = on_requests_finished = do_nothing

    def __init__(self, vllm_config: Any, *args: object) -> None:
        self._count = vllm_config.speculative_config.num_speculative_tokens

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: Any,
        num_rejected: Any,
        last_sampled: Any,
        *others: object,
        **options: object,
    ) -> torch.Tensor:
        last = input_batch.query_start_loc[1 : input_batch.num_reqs + 1] - 1 - num_rejected
        return _propose(last_hidden_states, last, last_sampled[input_batch.idx_mapping], self._count)
