"""Where the API servers of vllm-omni's releases differ. `configs` has the stages' configs."""

from vllm import exceptions

from kv_patches.omni.standalone.engine_types import OmniRequestOutput, SpeechHandler, StageRequestOutput


def stage_output(output: OmniRequestOutput) -> StageRequestOutput:
    """Up to 0.27 an output holds its stage's. From 0.28 it is one."""
    return getattr(output, "request_output", output)  # type: ignore[arg-type]


def cloned_voices(speech: SpeechHandler) -> set[str]:
    """From 0.28, the model's adapter has those that were computed in advance."""
    adapter = getattr(speech, "_adapter", None)
    holder = getattr(adapter, "capabilities", speech)
    return {*speech.uploaded_speakers, *getattr(holder, "precomputed_speakers", ())}


def forget_speech_request(speech: SpeechHandler, request_id: str) -> None:
    """From 0.30, the handler keeps a note on each request until it makes the audio itself."""
    getattr(speech, "_speech_output_policies", {}).pop(request_id, None)


def refusal_status(error: Exception) -> int | None:
    """If the engine has refused a request. From 0.27, vLLM's refusals are not ValueErrors."""
    if status := getattr(error, "http_status", None):
        return int(status)
    return (
        400 if isinstance(error, (ValueError, getattr(exceptions, "VLLMClientError", ValueError))) else None
    )
