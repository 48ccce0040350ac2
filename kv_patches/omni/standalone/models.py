"""What vllm-omni's own models require of their input, where their configs do not say.

A model that is given anything else raises in its forward pass, which ends the whole engine.
"""

from typing import NamedTuple

from kv_patches.omni.standalone.stage import PipelineStage


class ModelInput(NamedTuple):
    takes_codes: bool = True
    needs_chat: bool = False
    """The model finds its input by the chat template's roles."""
    codebook_size: int | None = None
    codebooks: int = 1
    """How many codes make one frame. A partial frame would shift the other requests of the batch."""


_INPUTS = {
    ("Qwen3OmniMoeForConditionalGeneration", "talker"): ModelInput(takes_codes=False, needs_chat=True),
    ("Qwen2_5OmniForConditionalGeneration", "talker"): ModelInput(takes_codes=False, needs_chat=True),
    ("IndexTTS2S2MelDecoder", "indextts2_s2mel_decoder"): ModelInput(takes_codes=False),
    ("MiniCPMO45OmniForConditionalGeneration", "tts"): ModelInput(takes_codes=False),
    ("Qwen3TTSTalkerForConditionalGeneration", "qwen3_tts"): ModelInput(takes_codes=False),
    ("Qwen3OmniMoeForConditionalGeneration", "code2wav"): ModelInput(codebook_size=2048, codebooks=16),
    ("Qwen3TTSCode2Wav", "code2wav"): ModelInput(codebook_size=2048),
}


def input_of(config: PipelineStage) -> ModelInput:
    return _INPUTS.get((config.model_arch or "", config.model_stage or ""), ModelInput())
