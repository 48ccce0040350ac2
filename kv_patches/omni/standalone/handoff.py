"""What the next stage needs of a finished request: its codes, or a handle.

Both come from the model's own functions, called as the worker and the orchestrator call them. So
the next stage gets what it would get in the orchestrated pipeline.
"""

import inspect
import itertools
import pkgutil
from types import SimpleNamespace

import torch
from vllm_omni.data_entry_keys import flatten_payload

from kv_patches.omni.standalone import codes, models, releases, signatures
from kv_patches.omni.standalone.bodies import Handle, StageError
from kv_patches.omni.standalone.outbox import payload_key
from kv_patches.omni.standalone.protocols import OmniPrompt, OmniRequestOutput
from kv_patches.omni.standalone.stage import Config, PipelineStage, Stage

_NEXT_STAGES_OWN = {"target_model_config", "next_stage_hf_config"}
"""Arguments that an input processor may ask for, and that only the next stage's server has."""


def handle(stage: Stage, prompt: object, output: OmniRequestOutput) -> Handle:
    """Makes the handle of a finished `output`, on which the scheduler has put the sender's address."""
    assert stage.following is not None
    if check := models.input_of(stage.following).check_chat:
        check(output.prompt_token_ids, len(output.outputs[0].cumulative_token_ids))
    inputs = _next_inputs(stage.following, prompt, output)
    if len(inputs) != 1:
        raise StageError(500, f"the output of {stage} makes {len(inputs)} requests to the next, not one")
    tokens = inputs[0]["prompt_token_ids"] or [0]
    fields = {
        **(output.kv_transfer_params or {}),
        "remote_stage_id": stage.id,
        "prompt": [(token, len(list(run))) for token, run in itertools.groupby(tokens)],
        "additional_information": inputs[0].get("additional_information") or {},
    }
    try:
        made = Handle.model_validate(fields)
        digest = made.digest()
    except (TypeError, ValueError) as error:
        raise StageError(500, f"what the stage after {stage} needs does not fit a handle: {error}") from error
    secret = signatures.secret_for(stage.signing_key, payload_key(made.remote_request_id, stage.id))
    made.signature = signatures.sign(secret, digest)
    return made


def _next_inputs(following: PipelineStage, prompt: object, output: OmniRequestOutput) -> list[OmniPrompt]:
    if path := following.custom_process_input_func:
        processor = pkgutil.resolve_name(path)
        parameters = inspect.signature(processor).parameters
        if _NEXT_STAGES_OWN & parameters.keys():
            raise StageError(500, f"{path} needs the next stage's model config, which this server lacks")
        arguments = [[output], prompt, bool(following.requires_multimodal_data)]
        positional = [each for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        # A fourth is the state of a streaming session, which a standalone stage does not have.
        return processor(*arguments, *[None for each in positional[3:4] if each.default is each.empty])
    if following.worker_type == "generation":
        # The payload's codes take the prompt's place.
        return [{"prompt_token_ids": [0]}]
    return [{"prompt_token_ids": list(output.outputs[0].cumulative_token_ids)}]


def frames(stage: Stage, output: OmniRequestOutput, async_scheduling: bool) -> list[list[int]]:
    """The codes that the next stage would be sent. Empty if the output has none.

    A talker's raw output also has rows for its prompt and its stop token, which its transform drops.
    """
    produced = flatten_payload(dict(getattr(output.outputs[0], "multimodal_output", None) or {}))
    raw = produced.get("codes.audio")
    transform = stage.config.custom_process_next_stage_input_func
    generated = list(output.outputs[0].cumulative_token_ids)
    if async_scheduling and output.outputs[0].finish_reason == "length":
        # No step follows, so the runner still has a placeholder for the last token.
        generated[-1:] = [-1]
    sent = _transformed(transform, stage.settings, produced, output, generated) if transform else None
    if sent is None:
        return [] if raw is None or raw.numel() == 0 else raw.long().reshape(len(raw), -1).tolist()
    codebooks = raw.shape[1] if raw is not None and raw.ndim == 2 and raw.numel() else 1
    return codes.as_frames(torch.as_tensor(sent).long().flatten().tolist(), codebooks)


def _transformed(
    transform: str, settings: Config, produced: Config, output: OmniRequestOutput, generated: list[int]
) -> object:
    request = SimpleNamespace(
        request_id=output.request_id,
        req_id=output.request_id,
        prompt_token_ids=output.prompt_token_ids,
        output_token_ids=generated,
        all_token_ids=[*output.prompt_token_ids, *generated],
    )
    # The output processor has renamed the worker's "hidden" after the stage's output type.
    pooling_output = {"hidden": produced["latent"], **produced} if "latent" in produced else produced
    function = pkgutil.resolve_name(transform)
    name = releases.output_parameter(function)
    runner = SimpleNamespace(connector=SimpleNamespace(config=settings))
    payload = function(transfer_manager=runner, request=request, **{name: pooling_output})
    if payload is None:
        return []
    return payload.get("codes", {}).get("audio")
