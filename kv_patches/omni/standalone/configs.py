"""A stage's config, in either of vllm-omni's forms: a mapping up to 0.28, and typed from 0.30."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from vllm_omni.config.yaml_util import create_config, to_dict

from kv_patches.omni.standalone.stage import TRANSFORM, Config, PipelineStage, Stage

_OVERRIDES = "kv_patches_engine_arguments"

EngineStageConfig = Any


def read(config: EngineStageConfig) -> PipelineStage:
    return _read_typed(config) if dataclasses.is_dataclass(config) else _read_mapping(to_dict(config))


def _read_mapping(config: Config) -> PipelineStage:
    arguments = config["engine_args"]
    return PipelineStage(
        id=config["stage_id"],
        model_arch=arguments.get("model_arch"),
        model_stage=arguments.get("model_stage"),
        is_diffusion=config.get("stage_type") == "diffusion",
        worker_type=arguments.get("worker_type"),
        final_output_type=config.get("final_output_type"),
        engine_output_type=arguments.get("engine_output_type"),
        input_processor=config.get("custom_process_input_func"),
        requires_multimodal_data=config["runtime"].get("requires_multimodal_data", False),
        transform=arguments.get(TRANSFORM),
        max_tokens=config.get("default_sampling_params", {}).get("max_tokens"),
        kv_cache=arguments.get("omni_kv_config") or {},
        expands_prompts=bool(config.get("prompt_expand_func")),
        async_chunk=bool(arguments.get("async_chunk")),
        pipeline_parallel_size=arguments.get("pipeline_parallel_size") or 1,
    )


def _read_typed(config: EngineStageConfig) -> PipelineStage:
    return PipelineStage(
        id=config.stage_id,
        model_arch=config.model_config.model_arch,
        model_stage=config.model_stage,
        is_diffusion=config.stage_type == "diffusion",
        worker_type=config.worker_type,
        final_output_type=config.final_output_type,
        engine_output_type=config.engine_output_type,
        input_processor=config.custom_process_input_func,
        requires_multimodal_data=config.requires_multimodal_data,
        transform=config.custom_process_next_stage_input_func,
        max_tokens=(config.model_config.default_sampling_params or {}).get("max_tokens"),
        kv_cache=config.connector_config.omni_kv_config or {},
        expands_prompts=bool(config.prompt_expand_func),
        async_chunk=config.connector_config.async_chunk,
        pipeline_parallel_size=config.parallel_config.pipeline_parallel_size or 1,
        uses_v2_runner=config.model_config.use_v2_model_runner,
        may_be_bypassed=bool(getattr(config, "bypass_without_modalities", ())),
    )


def alone(config: EngineStageConfig, stage: Stage) -> EngineStageConfig:
    """A copy of the config in which the stage is stage 0 and has the final output, for the orchestrator."""
    first_and_last = {"stage_id": 0, "final_output": True, "final_output_type": stage.output_type}
    if not dataclasses.is_dataclass(config):
        own = {"engine_input_source": [], _OVERRIDES: stage.engine_arguments}
        return create_config(to_dict(config) | first_and_last | own)
    changed: EngineStageConfig = copy.copy(config)
    changed.stage_pipeline_config = dataclasses.replace(
        changed.stage_pipeline_config, input_sources=(), **first_and_last
    )
    setattr(changed, _OVERRIDES, stage.engine_arguments)
    return changed


def engine_arguments(config: EngineStageConfig) -> Mapping[str, object]:
    """The engine arguments that `alone` has put in this config. Empty for any other config."""
    fields = vars(config) if dataclasses.is_dataclass(config) else to_dict(config)
    return fields.get(_OVERRIDES, {})
