"""toy_chat: thinker, vocoder. toy_omni: thinker, talker, vocoder. toy_speech: talker, vocoder."""

import torch
from vllm_omni.config.stage_config import PipelineConfig, StageExecutionType, StagePipelineConfig

BYTES_PER_BALLAST_TOKEN = 100_000
# Before 0.28, vllm-omni has a list of the stages that wait for a payload.
ASKS_FOR_PAYLOADS = (
    {"requires_full_payload_input": True}
    if hasattr(StagePipelineConfig, "requires_full_payload_input")
    else {}
)


def thinker_payload(transfer_manager, pooling_output, request):
    """Each `w0` in the prompt adds ballast, so that a test can choose the payload's size."""
    hidden = pooling_output["hidden"]
    ballast = torch.ones(request.prompt_token_ids.count(0) * BYTES_PER_BALLAST_TOKEN, dtype=torch.uint8)
    return {
        "codes": {"audio": hidden[:, 0].long()},
        "hidden_states": {"output": hidden},
        "embed": {"prefill": ballast},
        "meta": {"finished": torch.tensor(True)},
    }


def talker_payload(transfer_manager, pooling_output, request):
    frames = pooling_output["codes.audio"][len(request.prompt_token_ids) :]
    return {"codes": {"audio": frames.T.flatten()}, "meta": {"finished": torch.tensor(True)}}


def talker_input(source_outputs, prompt=None, requires_multimodal_data=False, streaming_context=None):
    """One placeholder for each of the thinker's hidden states, and the chat's speaker."""
    [thinker] = source_outputs
    length = len(thinker.prompt_token_ids) + len(thinker.outputs[0].cumulative_token_ids) - 1
    asked = prompt.get("additional_information", {})
    speaker = {"speaker": asked["speaker"]} if "speaker" in asked else None
    return [{"prompt_token_ids": [0] * length, "additional_information": speaker}]


def vocoder_input(source_outputs, prompt=None, requires_multimodal_data=False):
    return [{"prompt_token_ids": [0]}]


def _thinker():
    return StagePipelineConfig(
        stage_id=0,
        model_stage="thinker",
        model_arch="ToyThinker",
        owns_tokenizer=True,
        final_output=True,
        final_output_type="text",
        engine_output_type="latent",
        custom_process_next_stage_input_func=f"{__name__}.thinker_payload",
    )


def _talker(stage_id):
    return StagePipelineConfig(
        stage_id=stage_id,
        model_stage="toy_talker",
        model_arch="ToyTalker",
        input_sources=(0,) if stage_id else (),
        owns_tokenizer=stage_id == 0,
        engine_output_type="latent",
        sync_process_input_func=f"{__name__}.talker_input" if stage_id else None,
        custom_process_next_stage_input_func=f"{__name__}.talker_payload",
        sampling_constraints={"detokenize": False},
        **(ASKS_FOR_PAYLOADS if stage_id else {}),
    )


def _vocoder(stage_id):
    return StagePipelineConfig(
        stage_id=stage_id,
        model_stage="code2wav",
        model_arch="ToyVocoder",
        execution_type=StageExecutionType.LLM_GENERATION,
        input_sources=(stage_id - 1,),
        final_output=True,
        final_output_type="audio",
        engine_output_type="audio",
        sync_process_input_func=f"{__name__}.vocoder_input",
        **ASKS_FOR_PAYLOADS,
    )


PIPELINES = (
    PipelineConfig(model_type="toy_chat", stages=(_thinker(), _vocoder(1))),
    PipelineConfig(model_type="toy_omni", stages=(_thinker(), _talker(1), _vocoder(2))),
    PipelineConfig(model_type="toy_speech", stages=(_talker(0), _vocoder(1))),
)
