"""Where the releases of vllm-omni differ, for standalone stages."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from kv_patches.engine.added_fields import ENGINE_ARGUMENTS, STANDALONE
from kv_patches.omni.connectors.protocols import OmniRequest
from kv_patches.omni.standalone.protocols import OmniRequestOutput, SpeechHandler
from kv_patches.omni.standalone.stage import Config, PipelineStage, Stage
from kv_patches.runtime import defines

COMMAND = "vllm_omni.entrypoints.cli.serve"
FROM_TYPED = "build_engine_args_dict_from_omni_stage_config"
TYPED = defines(f"vllm_omni.engine.stage_runtime:{FROM_TYPED}")
OPTIONAL = (
    "vllm.exceptions:VLLMClientError",
    "vllm.exceptions:GracefulHTTPError.http_status",
    "vllm_omni.config.omni_config:BaseVllmOmniStageConfig.bypass_without_modalities",
    "vllm_omni.entrypoints.openai.serving_speech:OmniOpenAIServingSpeech._speech_output_policies",
)
"""The seams that are used only if a build has them."""


def read(config: Any) -> PipelineStage:
    """A stage's config is a mapping up to 0.28, and typed from 0.30. Both nest the same names."""
    if dataclasses.is_dataclass(config):
        typed: Any = config
        parts = [typed, typed.model_config, typed.connector_config, typed.parallel_config]
    else:
        parts = [whole := _as_dict(config), whole["engine_args"], whole["runtime"]]

    def find(name: str) -> Any:
        found = (part.get(name) if isinstance(part, dict) else getattr(part, name, None) for part in parts)
        return next((value for value in found if value is not None), None)

    return PipelineStage(*(find(field.name) for field in dataclasses.fields(PipelineStage)))


def alone(config: Any, stage: Stage) -> Any:
    """A copy of the config in which the stage is stage 0 and has the final output, for the orchestrator."""
    first_and_last = {"stage_id": 0, "final_output": True, "final_output_type": stage.output_type}
    if not dataclasses.is_dataclass(config):
        from vllm_omni.config.yaml_util import create_config

        own = {"engine_input_source": [], ENGINE_ARGUMENTS: stage.engine_arguments}
        return create_config(_as_dict(config) | first_and_last | own)
    changed: Any = copy.copy(config)
    changed.stage_pipeline_config = dataclasses.replace(
        changed.stage_pipeline_config, input_sources=(), **first_and_last
    )
    setattr(changed, ENGINE_ARGUMENTS, stage.engine_arguments)
    return changed


def engine_arguments(config: Any) -> Mapping[str, object]:
    """The engine arguments that `alone` has put in this config. Empty for any other config."""
    return _as_dict(config).get(ENGINE_ARGUMENTS, {})


def _as_dict(config: Any) -> Config:
    from vllm_omni.config.yaml_util import to_dict

    return vars(config) if dataclasses.is_dataclass(config) else to_dict(config)


def edges_of(model_config: object) -> Config:
    """The stage's two connectors. Empty on an ordinary server, whatever its build keeps in a model config."""
    connector = getattr(model_config, "stage_connector_config", None)
    return (connector.get("extra") or {}).get(STANDALONE, {}) if isinstance(connector, dict) else {}


def extra_args(request: OmniRequest) -> Config:
    return (request.sampling_params and request.sampling_params.extra_args) or {}


def has_engine(client: object) -> bool:
    """A chat handler for a diffusion model may have no client."""
    return hasattr(client, "engine")


def stage_output(output: OmniRequestOutput) -> OmniRequestOutput:
    """The stage's own output. Up to 0.27 it is a field of `output`, and from 0.28 `output` itself."""
    return getattr(output, "request_output", output)


def output_parameter(transform: Callable[..., object]) -> str:
    """The name under which a transform takes its stage's output. From 0.30 it may be either."""
    takes = inspect.signature(transform).parameters
    return "multimodal_output" if "multimodal_output" in takes else "pooling_output"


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
    from vllm import exceptions

    if status := getattr(error, "http_status", None):
        return int(status)
    return (
        400 if isinstance(error, (ValueError, getattr(exceptions, "VLLMClientError", ValueError))) else None
    )
