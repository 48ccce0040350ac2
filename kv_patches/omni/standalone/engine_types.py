"""What standalone stages use of the engine's objects. `seams` checks the same names in its source."""

from collections.abc import AsyncGenerator, Awaitable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from kv_patches.omni.connectors.engine_names import GetResult, Metadata, PutResult

OmniPrompt = dict[str, Any]


class StageSamplingParams(Protocol):
    extra_args: dict[str, Any] | None
    max_tokens: int | None
    min_tokens: int
    stop: list[str] | None
    output_kind: object

    def clone(self) -> "StageSamplingParams": ...


class StageRequest(Protocol):
    request_id: str
    client_index: int
    num_prompt_tokens: int
    sampling_params: StageSamplingParams


class StageModelConfig(Protocol):
    stage_id: int
    stage_connector_config: dict[str, Any]
    worker_type: str
    max_model_len: int
    skip_tokenizer_init: bool

    def get_vocab_size(self) -> int: ...


class StageVllmConfig(Protocol):
    model_config: StageModelConfig


# The scheduler and the runner.


class InputRegistration(Protocol):
    request_id: str
    sender: Mapping[str, Any]
    """Added here: the request's `wire.HANDLE`."""


class ConnectorReport(Protocol):
    stage_recv_req_ids: set[str]
    request_metadata: dict[str, dict[str, object]]
    sender: tuple[str, int]
    """Added here: the address of the outgoing connector."""


class InputCoordinator(Protocol):
    pending_input_registrations: list[InputRegistration]
    _full_payload_input_received: set[str]


class StageScheduler(Protocol):
    vllm_config: StageVllmConfig
    requests: Mapping[str, StageRequest]
    input_coordinator: InputCoordinator | None
    _latest_omni_connector_output: ConnectorReport | None

    def finish_requests(self, request_ids: str, finished_status: object) -> object: ...


class StageSchedulerOutput(Protocol):
    num_scheduled_tokens: Mapping[str, int]


class StageRunnerOutput(Protocol):
    omni_connector_output: ConnectorReport


class StageCoreOutput(Protocol):
    request_id: str
    finished: bool
    kv_transfer_params: Metadata | None


class StageCoreOutputs(Protocol):
    outputs: list[StageCoreOutput]


class StageModelRunner(Protocol):
    model_config: StageModelConfig

    def is_data_transfer_rank(self) -> bool: ...
    def _poll_single_request(self, req_id: str) -> bool: ...


class AddressedConnector(Protocol):
    buffer_ttl_seconds: float
    _local_buffers: Mapping[str, object]

    def put(self, from_stage: str, to_stage: str, put_key: str, data: object) -> PutResult: ...
    def get(self, from_stage: str, to_stage: str, get_key: str, metadata: Metadata) -> GetResult: ...
    def cleanup(self, request_id: str, from_stage: str, to_stage: str) -> None: ...
    def get_connection_info(self) -> Metadata: ...
    def close(self) -> None: ...
    def _cleanup_stale_buffers(self) -> None: ...


# The API server.


class StageCompletion(Protocol):
    cumulative_token_ids: Iterable[int]
    finish_reason: str | None
    stop_reason: str | int | None


class StageRequestOutput(Protocol):
    request_id: str
    prompt_token_ids: list[int]
    outputs: Sequence[StageCompletion]
    kv_transfer_params: Metadata | None


class OmniRequestOutput(Protocol):
    finished: bool
    outputs: Sequence[StageCompletion]
    multimodal_output: Mapping[str, Any]
    kv_transfer_params: Metadata


OmniRequestOutputs = AsyncGenerator[OmniRequestOutput, None]


class AudioPool(Protocol):
    def _infer_audio_sample_rate(self, mm_output: dict[str, object]) -> int: ...


class OmniEngine(Protocol):
    stage_pools: Sequence[AudioPool]

    def collective_rpc_async(self, method: str, timeout: float, args: tuple[str]) -> Awaitable[object]: ...


class OmniClient(Protocol):
    engine: OmniEngine
    model_config: StageModelConfig
    default_sampling_params_list: Sequence[StageSamplingParams]

    def generate(self, prompt: OmniPrompt, **options: object) -> OmniRequestOutputs: ...


class EncodedAudio(Protocol):
    audio_data: bytes
    media_type: str


class SpeechHandler(Protocol):
    uploaded_speakers: Iterable[str]

    def create_audio(self, audio_obj: object) -> EncodedAudio: ...
    async def _check_model(self, request: object) -> Any: ...
    async def _prepare_speech_generation(
        self, request: object, request_id: str
    ) -> tuple[str, OmniRequestOutputs, object]: ...
