"""Where the API servers of vllm-omni's releases differ. `configs` has the stages' configs."""

from vllm import exceptions

from kv_patches.omni.standalone.engine_types import OmniRequestOutput, SpeechHandler, StageRequestOutput


def stage_output(output: OmniRequestOutput) -> StageRequestOutput:
    """The stage's own output. Up to 0.27 it is a field of `output`, and from 0.28 `output` itself."""
    return getattr(output, "request_output", output)  # type: ignore[arg-type]


def cloned_voices(speech: SpeechHandler) -> set[str]:
    """The names of the uploaded and precomputed voices. From 0.28 the model's adapter has the latter."""
    adapter = getattr(speech, "_adapter", None)
    holder = getattr(adapter, "capabilities", speech)
    return {*speech.uploaded_speakers, *getattr(holder, "precomputed_speakers", ())}


def forget_speech_request(speech: SpeechHandler, request_id: str) -> None:
    """Drops the note that, from 0.30, the handler keeps on a request until it makes the audio itself."""
    getattr(speech, "_speech_output_policies", {}).pop(request_id, None)


def refusal_status(error: Exception) -> int | None:
    """The HTTP status if `error` is a refusal, or None. From 0.27, vLLM's refusals are not ValueErrors."""
    if status := getattr(error, "http_status", None):
        return int(status)
    return (
        400 if isinstance(error, (ValueError, getattr(exceptions, "VLLMClientError", ValueError))) else None
    )
