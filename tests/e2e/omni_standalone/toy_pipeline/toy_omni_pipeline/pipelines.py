"""`toy_chat`: a thinker whose payload has any size that a test asks for, and a vocoder."""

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


def vocoder_input(source_outputs, prompt=None, requires_multimodal_data=False):
    return [{"prompt_token_ids": [0]}]


THINKER = StagePipelineConfig(
    stage_id=0,
    model_stage="thinker",
    model_arch="ToyThinker",
    owns_tokenizer=True,
    final_output=True,
    final_output_type="text",
    engine_output_type="latent",
    custom_process_next_stage_input_func=f"{__name__}.thinker_payload",
)
VOCODER = StagePipelineConfig(
    stage_id=1,
    model_stage="code2wav",
    model_arch="ToyVocoder",
    execution_type=StageExecutionType.LLM_GENERATION,
    input_sources=(0,),
    final_output=True,
    final_output_type="audio",
    engine_output_type="audio",
    sync_process_input_func=f"{__name__}.vocoder_input",
    **ASKS_FOR_PAYLOADS,
)
PIPELINE = PipelineConfig(model_type="toy_chat", stages=(THINKER, VOCODER))
