"""What standalone stages use of vllm-omni's objects, besides those in `omni.connectors.protocols`."""

from collections.abc import AsyncGenerator, Awaitable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from kv_patches.omni.connectors.protocols import Metadata, StagePool

OmniPrompt = dict[str, Any]
OmniRequestOutputs = AsyncGenerator["OmniRequestOutput", None]


class OmniModelConfig(Protocol):
    stage_id: int
    stage_connector_config: dict[str, Any]
    worker_type: str
    max_model_len: int
    skip_tokenizer_init: bool

    def get_vocab_size(self) -> int: ...


class OmniModelRunner(Protocol):
    model_config: OmniModelConfig

    def is_data_transfer_rank(self) -> bool: ...
    def _poll_single_request(self, req_id: str) -> bool: ...


class OmniConnectorOutput(Protocol):
    stage_recv_req_ids: set[str]
    request_metadata: dict[str, dict[str, object]]
    sender: tuple[str, int]
    """Added here: the address of the outgoing connector."""


class OmniRequestOutput(Protocol):
    request_id: str
    finished: bool
    prompt_token_ids: list[int]
    outputs: Sequence[Any]
    multimodal_output: Mapping[str, Any]
    kv_transfer_params: Metadata


class OmniEngine(Protocol):
    stage_pools: Sequence[StagePool]

    def collective_rpc_async(self, method: str, timeout: float, args: tuple[str]) -> Awaitable[object]: ...


class OmniClient(Protocol):
    engine: OmniEngine
    model_config: OmniModelConfig
    vllm_config: Any
    default_sampling_params_list: Sequence[Any]

    def generate(self, prompt: OmniPrompt, **options: object) -> OmniRequestOutputs: ...


class SpeechHandler(Protocol):
    uploaded_speakers: Iterable[str]

    def create_audio(self, audio_obj: object) -> Any: ...
    async def _check_model(self, request: object) -> Any: ...
    async def _prepare_speech_generation(self, request: object, request_id: str) -> tuple[Any, ...]: ...
