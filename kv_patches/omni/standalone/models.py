"""What vllm-omni's own models require of their input, where their configs do not say.

A model that is given anything else raises in its forward pass, which ends the whole engine.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kv_patches.omni.standalone.stage import PipelineStage

_IM_START, _SYSTEM, _USER, _ASSISTANT = 151644, 8948, 872, 77091


def _check_qwen3_chat(prompt: Sequence[int], num_generated: int) -> None:
    starts = [index for index, token in enumerate(prompt) if token == _IM_START]
    roles = [prompt[index + 1] if index + 1 < len(prompt) else None for index in starts]
    if not {_SYSTEM, _USER, _ASSISTANT}.issuperset(roles):
        raise ValueError("the talker speaks only chats whose turns are the system's, user's and assistant's")
    if len(roles) < 2 or roles[-1] != _ASSISTANT:
        raise ValueError("the talker speaks only an assistant's turn that follows another turn")
    # It needs states for the turn's first three tokens, and gets none for the last two of the answer.
    if len(prompt) - starts[-1] + num_generated < 5:
        raise ValueError("the answer is too short for the talker to speak: it needs two tokens or more")


class ModelInput(NamedTuple):
    takes_codes: bool = True
    needs_chat: bool = False
    """The model finds its input by the chat template's roles."""
    check_chat: Callable[[Sequence[int], int], None] | None = None
    """Gets a chat's prompt and the length of its answer, and raises ValueError if the model would raise."""
    codebook_size: int | None = None
    codebooks: int = 1
    """How many codes make one frame. A partial frame would shift the other requests of the batch."""


_INPUTS = {
    ("Qwen3OmniMoeForConditionalGeneration", "talker"): ModelInput(
        takes_codes=False, needs_chat=True, check_chat=_check_qwen3_chat
    ),
    ("Qwen2_5OmniForConditionalGeneration", "talker"): ModelInput(takes_codes=False, needs_chat=True),
    ("IndexTTS2S2MelDecoder", "indextts2_s2mel_decoder"): ModelInput(takes_codes=False),
    ("MiniCPMO45OmniForConditionalGeneration", "tts"): ModelInput(takes_codes=False),
    ("Qwen3TTSTalkerForConditionalGeneration", "qwen3_tts"): ModelInput(takes_codes=False),
    ("Qwen3OmniMoeForConditionalGeneration", "code2wav"): ModelInput(codebook_size=2048, codebooks=16),
    ("Qwen3TTSCode2Wav", "code2wav"): ModelInput(codebook_size=2048),
}


def input_of(config: PipelineStage) -> ModelInput:
    return _INPUTS.get((config.model_arch or "", config.model_stage or ""), ModelInput())
