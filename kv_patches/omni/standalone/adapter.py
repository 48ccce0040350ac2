"""What standalone stages wrap and use in vllm-omni, and the declaration of `omni.standalone`.

Symptom: the stages of a speech or omni model cannot be scaled apart, since one orchestrator starts them all.
Rule: an ordinary server gets two flags, and nothing on the path of its requests. An object is wrapped when
its config says that it belongs to a standalone stage. No build is kept from starting: where any seam below
differs, the patch is unsupported, and only refuses `--standalone`.
"""

import functools
from typing import Any

from kv_patches.omni.connectors.declaration import PACKAGE, TE, TRANSFER_ENGINE
from kv_patches.omni.standalone import chat, engine, flags, releases, scheduler, worker
from kv_patches.omni.standalone.engine import Standalone
from kv_patches.omni.standalone.scheduler import Inputs, inputs_of
from kv_patches.omni.standalone.worker import Edges
from kv_patches.runtime import OMNI, Inner, Patch, Row, Sign, Target, activity, members, seams
from kv_patches.runtime.build import Build

NAME = "omni.standalone"
_API_SERVER = "vllm_omni.entrypoints.openai.api_server"
_SPEECH = f"{_API_SERVER}:OmniOpenAIServingSpeech"
_ADAPTERS = "vllm_omni.entrypoints.openai.tts_adapters.base"
_COORDINATOR = "vllm_omni.core.sched.omni_scheduling_coordinator:OmniSchedulingCoordinator"
_CONFIGS = "vllm_omni.config.omni_config"


def refusal(build: Build) -> str | None:
    """Why this build cannot run a standalone stage. None if it can."""
    hooks = [hook for row in ROWS if (hook := row.hook((0, 0))).when.holds(build)]
    found = (seams.drift(seam, hook.module, build.source) for hook in hooks for seam in hook.seams)
    if not (moved := list(dict.fromkeys(map(str, filter(None, found))))):
        return None
    others = f"; and {len(moved) - 3} more" if len(moved) > 3 else ""
    return (
        f"--standalone is not supported on {build.describe(OMNI)}: {'; '.join(moved[:3])}{others}. "
        "kv-patches runs standalone stages on vllm-omni 0.26 to 0.32."
    )


def _add_routes(inner: Inner[None], app: Any) -> None:
    """The app has all of its own routes and handlers by now."""
    inner(app)
    if standalone := engine.of_client(app.state.engine_client):
        from kv_patches.omni.standalone import routes

        routes.add(app, standalone)


_validate = functools.partial(flags.validate, functools.cache(lambda: refusal(Build.installed())))
COMMAND = Target(f"{releases.COMMAND}:OmniServeCommand")
# Plugins load while `subparser_init` is running, so it is too late to wrap that.
PARSER = Target("vllm.utils.argparse_utils:FlexibleArgumentParser", after=releases.COMMAND, is_foreign=True)
_FLAGS = (
    PARSER.wrap("add_argument_group", flags.add, NAME, uses=(PARSER.address, COMMAND.seam("validate(args)"))),
    COMMAND.wrap("validate(args)", _validate, NAME),
)

ENGINE = Target("vllm_omni.engine.async_omni_engine:AsyncOmniEngine")
CLIENT = Target("vllm_omni.entrypoints.async_omni:AsyncOmni")
CHAT = Target(f"{_API_SERVER}:OmniOpenAIServingChat")
STAGES = Target("vllm_omni.engine.stage_runtime")
RUNTIME, TYPED_STAGES = Target(f"{STAGES.address}:StageRuntime"), Target(STAGES.address, releases.TYPED)
_SUBMIT = "_build_add_request_message(request_id, prompt, prompt_text, ...)"
_GENERATE = "generate(prompt, sampling_params, request_id, ...)"
_SERVER = (
    ENGINE.wrap("__init__(model, ...)", engine.start, NAME),
    ENGINE.each(_SUBMIT, Standalone.submit, NAME, rule=engine.standalone_of),
    RUNTIME.wrap("_build_logical_stage_init_plans(omni_transfer_config, ...)", engine.plan, NAME),
    STAGES.wrap("build_engine_args_dict(stage_config, model, ...)", engine.override, NAME),
    TYPED_STAGES.wrap(f"{releases.FROM_TYPED}(stage_config, model, ...)", engine.override, NAME),
    CLIENT.each(_GENERATE, Standalone.generate, NAME, rule=engine.of_client, uses=("engine",)),
    CHAT.each("create_chat_completion(request, raw_request)", chat.give_handle, NAME, only_if=chat.stage_of),
    CHAT.used(NAME, uses=("create_error_response(message)",)),
    Target(_API_SERVER).wrap("shutdown_unsupported_routes(app, endpoint_restrictions)", _add_routes, NAME),
)


def _scheduler_rows(own: Target) -> tuple[Row, ...]:
    coordinator = Target(_COORDINATOR, inside=(own, scheduler.set_coordinator))
    update = "update_from_output(scheduler_output, model_runner_output)"
    return (
        coordinator.each("collect_timed_out_request_ids(timeout_s)", Inputs.time_out, NAME, rule=inputs_of),
        coordinator.used(NAME, uses=("__init__(stage_id) | __init__(scheduler_max_num_seqs, stage_id)",)),
        coordinator.used(NAME, uses=("pending_input_registrations", "_full_payload_input_received")),
        own.each("add_request(request)", Inputs.add, NAME, rule=inputs_of),
        own.each("_consume_pending_connector_output(model_mode)", Inputs.consume, NAME, rule=inputs_of),
        own.each(update, scheduler.give_address, NAME, only_if=scheduler.sends),
        own.each(update, Inputs.report_failures, NAME, rule=inputs_of),
        own.used(
            NAME, uses=("finish_requests(request_ids, finished_status)", "_process_pending_input_timeouts()")
        ),
        own.used(NAME, uses=("vllm_config", "input_coordinator", "_latest_omni_connector_output")),
    )


# The runners' common base is built before any of them starts its connector.
RUNNER = Target(
    "vllm_omni.worker.omni_connector_model_runner_mixin:OmniConnectorModelRunnerMixin",
    inside=(Target("vllm_omni.worker.gpu_model_runner:OmniGPUModelRunner"), worker.with_edges),
)
_VOCODERS = (
    Target("vllm_omni.worker.gpu_generation_model_runner:GPUGenerationModelRunner"),
    Target("vllm_omni.platforms.npu.worker.npu_generation_model_runner:NPUGenerationModelRunner"),
)
_WORKER = (
    RUNNER.each("init_omni_connectors(model_config, ...)", Edges.open, NAME, rule=Edges),
    RUNNER.each("register_chunk_recv(request)", Edges.register, NAME, rule=Edges),
    RUNNER.each("_poll_single_request(req_id)", Edges.poll, NAME, rule=Edges),
    RUNNER.each(
        "accumulate_full_payload_output(req_id, pooler_output, request)", Edges.keep, NAME, rule=Edges
    ),
    RUNNER.each("get_omni_connector_output()", Edges.report, NAME, rule=Edges),
    RUNNER.each("cleanup_finished_request(req_id)", Edges.forget, NAME, rule=Edges),
    RUNNER.used(NAME, uses=("_create_connector(model_config)", "is_data_transfer_rank()", "connector")),
    *(own.each("_run_generation_model", worker.decode, NAME, only_if=worker.is_vocoder) for own in _VOCODERS),
)

_CALLED = (
    CLIENT.seam("vllm_config"),
    ENGINE.seam("collective_rpc_async(method, timeout, args)"),
    "vllm_omni.engine.async_omni_engine:apply_omni_final_stage_metadata(request, final_stage_id)",
    "vllm_omni.engine.orchestrator:build_engine_core_request_from_tokens(request_id, prompt, params)",
    "vllm_omni.engine.serialization:serialize_additional_information(raw_info)",
    "vllm_omni.engine.serialization:deserialize_additional_information(payload)",
    "vllm_omni.engine.stage_pool:StagePool._infer_audio_sample_rate(mm_output)",
    "vllm_omni.engine.arg_utils:OmniEngineArgs.stage_connector_spec",
    "vllm_omni.engine:OmniEngineCoreOutput",
    STAGES.seam("load_omni_transfer_config_for_model(model, config_path)"),
    RUNTIME.seam("_stage_configs"),
    ENGINE.seam("_resolve_stage_configs(model, kwargs, trust_remote_code)"),
    *members("vllm_omni.config.model:OmniModelConfig", "stage_connector_config", "stage_id", "worker_type"),
    "vllm_omni.config.endpoint_policy:build_rejection_handler(reason)",
    "vllm_omni.config.stage_config:resolve_deploy_yaml(path)",
    *map(Target("vllm_omni.config.yaml_util").seam, ("create_config(data)", "to_dict(obj)")),
    "vllm_omni.data_entry_keys:flatten_payload(payload)",
    "vllm_omni.model_executor.models.output_templates:OmniOutput.multimodal_outputs",
    *members("vllm_omni.outputs:OmniConnectorOutput", "stage_recv_req_ids", "request_metadata"),
    *map(
        Target("vllm_omni.outputs:OmniRequestOutput").seam,
        ("request_output | from_stage_output", "multimodal_output"),
    ),
    "vllm_omni.outputs:OmniModelRunnerOutput.omni_connector_output",
    "vllm_omni.outputs.mm_outputs:MultimodalCompletionOutput.multimodal_output",
    *map(Target("vllm.v1.serial_utils").seam, ("MsgpackEncoder.encode(obj)", "MsgpackDecoder.decode(bufs)")),
    "vllm.v1.worker.worker_base:WorkerBase",
    *map(Target(f"{PACKAGE}.factory").seam, ("OmniConnectorFactory.create_connector(spec)", "ConnectorSpec")),
    f"{PACKAGE}.utils.config:TRANSFER_ENGINE_CONNECTOR_NAMES",
    f"{PACKAGE}.utils.initialization:KV_REPLICA_PORT_STRIDE",
    f"{PACKAGE}.utils.kv_utils:get_omni_replica_id()",
    *members(
        f"{TRANSFER_ENGINE}:{TE}",
        *("get(from_stage, to_stage, get_key, metadata)", "put(from_stage, to_stage, put_key, data)"),
        *("cleanup(request_id, from_stage, to_stage)", "get_connection_info()"),
        *("buffer_ttl_seconds", "_cleanup_stale_buffers()", "_local_buffers"),
    ),
    *map(Target(_API_SERVER).seam, ("with_cancellation(handler_func)", "load_aware_call(func)")),
    *map(
        Target("vllm_omni.entrypoints.openai.protocol.audio").seam,
        ("OpenAICreateSpeechRequest", "CreateAudio"),
    ),
    *members(_SPEECH, "_prepare_speech_generation(request, request_id)", "_check_model(request)"),
    *members(_SPEECH, "create_audio(audio_obj)", "uploaded_speakers"),
    f"{_SPEECH}.precomputed_speakers | {_SPEECH}._adapter",
    f"{_SPEECH}.precomputed_speakers | {_ADAPTERS}:TTSModelAdapter.capabilities",
    f"{_SPEECH}.precomputed_speakers | {_ADAPTERS}:TTSCapabilities.precomputed_speakers",
)
_TYPED_CONFIG = (
    *members(
        f"{_CONFIGS}:BaseVllmOmniStageConfig",
        *(
            "stage_pipeline_config",
            "stage_id",
            "stage_type",
            "model_stage",
            "worker_type",
            "prompt_expand_func",
        ),
        *("final_output_type", "engine_output_type", "requires_multimodal_data", "custom_process_input_func"),
        *("custom_process_next_stage_input_func", "model_config", "connector_config", "parallel_config"),
    ),
    *members(
        f"{_CONFIGS}:OmniStageModelConfig", "model_arch", "default_sampling_params", "use_v2_model_runner"
    ),
    *members(f"{_CONFIGS}:OmniStageConnectorConfig", "async_chunk", "omni_kv_config"),
    f"{_CONFIGS}:OmniStageParallelConfig.pipeline_parallel_size",
    *members(
        f"{_CONFIGS}:StagePipelineConfig", "stage_id", "input_sources", "final_output", "final_output_type"
    ),
)

ROWS: tuple[Row, ...] = (
    *_FLAGS,
    *_SERVER,
    *_scheduler_rows(Target("vllm_omni.core.sched.omni_ar_scheduler:OmniARScheduler")),
    *_scheduler_rows(Target("vllm_omni.core.sched.omni_generation_scheduler:OmniGenerationScheduler")),
    *_WORKER,
    COMMAND.used(NAME, uses=_CALLED),
    COMMAND.used(NAME, uses=_TYPED_CONFIG, when=releases.TYPED),
)

PATCH = Patch(
    name=NAME,
    symptom="A pipeline's stages cannot run as separate servers, so they cannot be scaled apart",
    upstream=tuple(f"https://github.com/vllm-project/vllm-omni/pull/{number}" for number in (6883, 6893)),
    engine=OMNI,
    offered="",
    tested=OMNI.tested(">=0.26"),
    not_needed={"this build has standalone stages of its own": Sign(flags.are_taken)},
    unsupported={
        "this build's seams differ from 0.26 to 0.32; `--standalone` is refused with the details": Sign(
            lambda build: refusal(build) is not None, releases.OPTIONAL
        )
    },
    fallback=tuple(row.hook((0, 0)) for row in _FLAGS),
    messages=("error: unrecognized arguments: --standalone",),
    cause="The stock command has no such flag",
    active_if=activity.when_marked,
)
