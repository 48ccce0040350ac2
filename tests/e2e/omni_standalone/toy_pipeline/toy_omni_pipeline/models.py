"""Models with no weights and no attention, whose outputs can be worked out by hand."""

import torch
from torch import nn
from vllm_omni.model_executor.models.output_templates import OmniOutput

VOCABULARY = 64
SAMPLES_PER_CODE = 100
SAMPLE_RATE = 16000
UNDECODABLE = [61, 1, 61]


class _Counting(nn.Module):
    """The hidden state is the token, and the next token is one more."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.config = vllm_config.model_config.hf_config

    def embed_input_ids(self, input_ids, **_):
        return input_ids.float()[:, None].expand(-1, self.config.hidden_size).contiguous()

    def compute_logits(self, hidden_states, sampling_metadata=None):
        return 50.0 * nn.functional.one_hot((hidden_states[:, 0].long() + 1) % VOCABULARY, VOCABULARY).float()

    def load_weights(self, weights):
        return set()


class ToyThinker(_Counting):
    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None, **_):
        return self.embed_input_ids(input_ids)


class ToyVocoder(_Counting):
    """Each code becomes 100 samples of amplitude code / 64. Like a real one, it raises on some codes."""

    have_multimodal_outputs = True

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None, **kwargs):
        requests = input_ids.split(kwargs.get("seq_token_counts") or [len(input_ids)])
        if any(codes.tolist() == UNDECODABLE for codes in requests):
            raise ValueError("these codes are not whole frames")
        waves = [(codes.float() / VOCABULARY).repeat_interleave(SAMPLES_PER_CODE) for codes in requests]
        return OmniOutput(None, {"model_outputs": waves, "sr": [torch.tensor(SAMPLE_RATE)] * len(waves)})
