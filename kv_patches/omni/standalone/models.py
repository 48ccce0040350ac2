"""What vllm-omni's own models require of their input, where their configs do not say.

A model that is given anything else raises in its forward pass, which ends the whole engine.
"""

from kv_patches.omni.standalone.stage import PipelineStage

_OMNI_TALKERS = {
    ("Qwen3OmniMoeForConditionalGeneration", "talker"),
    ("Qwen2_5OmniForConditionalGeneration", "talker"),
}
_NEED_MORE_THAN_CODES = {
    *_OMNI_TALKERS,
    ("IndexTTS2S2MelDecoder", "indextts2_s2mel_decoder"),
    ("MiniCPMO45OmniForConditionalGeneration", "tts"),
    ("Qwen3TTSTalkerForConditionalGeneration", "qwen3_tts"),
}
_CODEBOOK_SIZES = {
    ("Qwen3OmniMoeForConditionalGeneration", "code2wav"): 2048,
    ("Qwen3TTSCode2Wav", "code2wav"): 2048,
}
_CODEBOOKS = {("Qwen3OmniMoeForConditionalGeneration", "code2wav"): 16}


def _model(config: PipelineStage) -> tuple[str, str]:
    return config.model_arch or "", config.model_stage or ""


def needs_chat(config: PipelineStage) -> bool:
    """Whether the model takes only chats, because it finds its input by the chat template's roles."""
    return _model(config) in _OMNI_TALKERS


def needs_more_than_codes(config: PipelineStage) -> bool:
    return _model(config) in _NEED_MORE_THAN_CODES


def codebooks(config: PipelineStage) -> int:
    """How many codes make one frame. A partial frame would shift the other requests of the batch."""
    return _CODEBOOKS.get(_model(config), 1)


def codebook_size(config: PipelineStage) -> int | None:
    return _CODEBOOK_SIZES.get(_model(config))
