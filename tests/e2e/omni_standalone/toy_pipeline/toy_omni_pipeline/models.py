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


class ToyTalker(_Counting):
    """Counts on from its prompt, and gives a frame of two codebooks for each token that it decodes.

    Like a real talker, it reads its prompt from the thinker's payload, shifted by the speaker; its
    prompt's rows are zeros; and its second codebook is state that only `postprocess()` advances.
    """

    have_multimodal_outputs = True
    has_postprocess = True

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None, **kwargs):
        tokens, frames = input_ids.clone(), torch.zeros(len(input_ids), 2, dtype=torch.long)
        spans = kwargs.get("request_token_spans") or ()
        for (start, end), state in zip(spans, kwargs.get("model_intermediate_buffer", ()), strict=False):
            if state.get("generated_len"):
                frames[start] = torch.tensor([tokens[start], int(state.get("steps", 0)) % VOCABULARY])
            elif "hidden_states" in state:
                [speaker] = state.get("speaker", ["w0"])
                thoughts = state["hidden_states"]["output"][:, 0][positions[start:end]]
                tokens[start:end] = (thoughts.to(tokens) + int(speaker[1:])) % VOCABULARY
        return OmniOutput(self.embed_input_ids(tokens), {"codes": {"audio": frames}})

    def postprocess(self, hidden_states, steps=0, **_):
        return {"steps": steps + 1}


class ToyVocoder(_Counting):
    """Each code becomes 100 samples of amplitude code / 64. Like a real one, it raises on some codes."""

    have_multimodal_outputs = True

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None, **kwargs):
        requests = input_ids.split(kwargs.get("seq_token_counts") or [len(input_ids)])
        if any(codes.tolist() == UNDECODABLE for codes in requests):
            raise ValueError("these codes are not whole frames")
        waves = [(codes.float() / VOCABULARY).repeat_interleave(SAMPLES_PER_CODE) for codes in requests]
        return OmniOutput(None, {"model_outputs": waves, "sr": [torch.tensor(SAMPLE_RATE)] * len(waves)})
