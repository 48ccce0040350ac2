"""Where standalone stages touch vllm-omni. All of it is checked when `--standalone` is given."""

from collections.abc import Mapping

from kv_patches.runtime import OMNI, members, seams
from kv_patches.runtime.build import Build

COMMAND = "vllm_omni.entrypoints.cli.serve"
AR_SCHEDULER = "vllm_omni.core.sched.omni_ar_scheduler"
GENERATION_SCHEDULER = "vllm_omni.core.sched.omni_generation_scheduler"
RUNNER = "vllm_omni.worker.omni_connector_model_runner_mixin"
VOCODER_RUNNERS = {
    "vllm_omni.worker.gpu_generation_model_runner": "GPUGenerationModelRunner",
    "vllm_omni.platforms.npu.worker.npu_generation_model_runner": "NPUGenerationModelRunner",
}
_ADAPTERS = "vllm_omni.entrypoints.openai.tts_adapters.base"
_CONNECTORS = "vllm_omni.distributed.omni_connectors"


HOOKS = {
    COMMAND: ("OmniServeCommand.validate(args)", "vllm.utils.argparse_utils:FlexibleArgumentParser"),
    AR_SCHEDULER: ("OmniARScheduler.__init__(...)", "OmniARScheduler.vllm_config"),
    GENERATION_SCHEDULER: ("OmniGenerationScheduler.__init__(...)", "OmniGenerationScheduler.vllm_config"),
    RUNNER: ("OmniConnectorModelRunnerMixin.init_omni_connectors(model_config, ...)",),
    **{module: members(name, "__init__(...)") for module, name in VOCODER_RUNNERS.items()},
}
"""The seams that are wrapped in every server, with or without `--standalone`."""

_SCHEDULER = (
    "add_request(request)",
    "finish_requests(request_ids, finished_status)",
    "update_from_output(scheduler_output, model_runner_output)",
    "_consume_pending_connector_output(model_mode)",
    "_process_pending_input_timeouts()",
    "_latest_omni_connector_output",
    "input_coordinator",
)

STANDALONE = {
    AR_SCHEDULER: members("OmniARScheduler", *_SCHEDULER),
    GENERATION_SCHEDULER: members("OmniGenerationScheduler", *_SCHEDULER),
    "vllm_omni.core.sched.omni_scheduling_coordinator": (
        "OmniSchedulingCoordinator.__init__(stage_id)"
        " | OmniSchedulingCoordinator.__init__(scheduler_max_num_seqs, stage_id)",
        *members(
            "OmniSchedulingCoordinator",
            "collect_timed_out_request_ids(timeout_s)",
            "pending_input_registrations",
            "_full_payload_input_received",
        ),
    ),
    RUNNER: members(
        "OmniConnectorModelRunnerMixin",
        "_create_connector(model_config)",
        "register_chunk_recv(request)",
        "_poll_single_request(req_id)",
        "cleanup_finished_request(req_id)",
        "accumulate_full_payload_output(req_id, pooler_output, request)",
        "get_omni_connector_output()",
        "is_data_transfer_rank()",
        "connector",
    ),
    **{module: members(name, "_run_generation_model") for module, name in VOCODER_RUNNERS.items()},
    "vllm_omni.model_executor.models.output_templates": ("OmniOutput.multimodal_outputs",),
    "vllm_omni.config.model": members("OmniModelConfig", "stage_connector_config", "stage_id", "worker_type"),
    "vllm_omni.outputs": (
        *members("OmniConnectorOutput", "stage_recv_req_ids", "request_metadata"),
        "OmniRequestOutput.request_output | OmniRequestOutput.from_stage_output",
        "OmniRequestOutput.multimodal_output",
        "OmniModelRunnerOutput.omni_connector_output",
    ),
    "vllm_omni.outputs.mm_outputs": ("MultimodalCompletionOutput.multimodal_output",),
    "vllm.v1.serial_utils": ("MsgpackEncoder.encode(obj)", "MsgpackDecoder.decode(bufs)"),
    "vllm.v1.worker.worker_base": ("WorkerBase",),
    f"{_CONNECTORS}.factory": ("OmniConnectorFactory.create_connector(spec)", "ConnectorSpec"),
    f"{_CONNECTORS}.utils.config": ("TRANSFER_ENGINE_CONNECTOR_NAMES",),
    f"{_CONNECTORS}.utils.initialization": ("KV_REPLICA_PORT_STRIDE",),
    f"{_CONNECTORS}.utils.kv_utils": ("get_omni_replica_id()",),
    f"{_CONNECTORS}.connectors.mooncake_transfer_engine_connector": members(
        "MooncakeTransferEngineConnector",
        "get(from_stage, to_stage, get_key, metadata)",
        "put(from_stage, to_stage, put_key, data)",
        "cleanup(request_id, from_stage, to_stage)",
        "get_connection_info()",
        "buffer_ttl_seconds",
        "_cleanup_stale_buffers()",
        "_local_buffers",
    ),
    "vllm_omni.config.endpoint_policy": ("build_rejection_handler(reason)",),
    "vllm_omni.config.stage_config": ("resolve_deploy_yaml(path)",),
    "vllm_omni.config.yaml_util": ("create_config(data)", "to_dict(obj)"),
    "vllm_omni.data_entry_keys": ("flatten_payload(payload)",),
    "vllm_omni.engine": ("OmniEngineCoreOutput",),
    "vllm_omni.engine.arg_utils": ("OmniEngineArgs.stage_connector_spec",),
    "vllm_omni.engine.async_omni_engine": (
        "AsyncOmniEngine.__init__(model, ...)",
        "AsyncOmniEngine._resolve_stage_configs(model, kwargs, trust_remote_code)",
        "AsyncOmniEngine._build_add_request_message(request_id, prompt, prompt_text, ...)",
        "AsyncOmniEngine.collective_rpc_async(method, timeout, args)",
        "apply_omni_final_stage_metadata(request, final_stage_id)",
    ),
    "vllm_omni.engine.orchestrator": ("build_engine_core_request_from_tokens(request_id, prompt, params)",),
    "vllm_omni.engine.serialization": (
        "serialize_additional_information(raw_info)",
        "deserialize_additional_information(payload)",
    ),
    "vllm_omni.engine.stage_pool": ("StagePool._infer_audio_sample_rate(mm_output)",),
    "vllm_omni.engine.stage_runtime": (
        "StageRuntime._build_logical_stage_init_plans(omni_transfer_config, ...)",
        "StageRuntime._stage_configs",
        "build_engine_args_dict(stage_config, model, ...)",
        "load_omni_transfer_config_for_model(model, config_path)",
    ),
    "vllm_omni.entrypoints.async_omni": ("AsyncOmni.generate(prompt, sampling_params, request_id, ...)",),
    "vllm_omni.entrypoints.openai.api_server": (
        "shutdown_unsupported_routes(app, endpoint_restrictions)",
        "with_cancellation(handler_func)",
        "load_aware_call(func)",
        "OmniOpenAIServingChat.create_chat_completion(request, raw_request)",
        "OmniOpenAIServingSpeech._prepare_speech_generation(request, request_id)",
        "OmniOpenAIServingSpeech._check_model(request)",
        "OmniOpenAIServingSpeech.create_audio(audio_obj)",
        "OmniOpenAIServingSpeech.uploaded_speakers",
        "OmniOpenAIServingSpeech.precomputed_speakers | OmniOpenAIServingSpeech._adapter",
        f"OmniOpenAIServingSpeech.precomputed_speakers | {_ADAPTERS}:TTSModelAdapter.capabilities",
        f"OmniOpenAIServingSpeech.precomputed_speakers | {_ADAPTERS}:TTSCapabilities.precomputed_speakers",
    ),
    "vllm_omni.entrypoints.openai.protocol.audio": ("OpenAICreateSpeechRequest", "CreateAudio"),
}

_BUILDS_FROM_TYPED = "vllm_omni.engine.stage_runtime:build_engine_args_dict_from_omni_stage_config"
_TYPED = "BaseVllmOmniStageConfig"
TYPED_CONFIGS = {
    "vllm_omni.config.omni_config": (
        f"{_BUILDS_FROM_TYPED}(stage_config, model, ...)",
        *members(_TYPED, "stage_pipeline_config", "stage_id", "stage_type", "model_stage", "worker_type"),
        *members(_TYPED, "final_output_type", "engine_output_type", "requires_multimodal_data"),
        *members(_TYPED, "custom_process_input_func", "custom_process_next_stage_input_func"),
        *members(_TYPED, "prompt_expand_func", "model_config", "connector_config", "parallel_config"),
        *members("OmniStageModelConfig", "model_arch", "default_sampling_params", "use_v2_model_runner"),
        *members("OmniStageConnectorConfig", "async_chunk", "omni_kv_config"),
        "OmniStageParallelConfig.pipeline_parallel_size",
        *members("StagePipelineConfig", "stage_id", "input_sources", "final_output", "final_output_type"),
    ),
}
"""What a build that starts its stages from typed configs must have too."""

OPTIONAL = (
    "vllm.exceptions:VLLMClientError",
    "vllm.exceptions:GracefulHTTPError.http_status",
    _BUILDS_FROM_TYPED,
    f"vllm_omni.config.omni_config:{_TYPED}.bypass_without_modalities",
    "vllm_omni.entrypoints.openai.serving_speech:OmniOpenAIServingSpeech._speech_output_policies",
)
"""The seams that are used only if a build has them."""


def drifts(build: Build, by_module: Mapping[str, tuple[str, ...]]) -> list[seams.Drift]:
    found = (seams.drift(seam, module, build.source) for module, each in by_module.items() for seam in each)
    return [drift for drift in found if drift]


def refusal(build: Build) -> str | None:
    """Why this build cannot run a standalone stage. None if it can."""
    moved = [*drifts(build, HOOKS), *drifts(build, STANDALONE)]
    if build.source.find(_BUILDS_FROM_TYPED):
        moved += drifts(build, TYPED_CONFIGS)
    if not moved:
        return None
    others = f"; and {len(moved) - 3} more" if len(moved) > 3 else ""
    return (
        f"--standalone is not supported on {build.describe(OMNI)}: "
        f"{'; '.join(map(str, moved[:3]))}{others}. "
        "kv-patches runs standalone stages on vllm-omni 0.26 to 0.32."
    )
