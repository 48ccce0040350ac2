"""What the patches use of vllm-omni's connectors, and of the objects that drive them."""

import threading
from collections import deque
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from kv_patches.engine.protocols import Request

Metadata = dict[str, Any]
PutResult = tuple[bool, int, Metadata | None]
GetResult = tuple[object, int] | None


class PoolEntry(NamedTuple):
    """The fields of the plain tuple that a transfer-engine sender keeps for each payload."""

    addresses: list[int]
    lengths: list[int]
    buffer: Any
    owned: bool
    """The connector allocated the buffer, and releases it."""
    is_fast_path: bool
    created: float


class TransferEngineConnector(Protocol):
    engine: object
    host: str
    rpc_port: int
    device_name: str
    protocol: str
    can_put: bool
    pool: object
    base_ptr: int
    pool_size: int
    allocator: object
    buffer_ttl_seconds: float
    zmq_ctx: Any
    _closed: bool
    _bind_error: Exception | None
    _req_local: threading.local
    _local_buffers: dict[str, tuple[Any, ...]]
    _local_buffers_lock: threading.Lock
    _sender_endpoints: dict[int, tuple[str, int]]

    def put(self, from_stage: str, to_stage: str, put_key: str, data: object) -> PutResult: ...
    def get(self, from_stage: str, to_stage: str, get_key: str, metadata: Metadata) -> GetResult: ...
    def cleanup(self, request_id: str, *edge: str) -> None: ...
    def get_connection_info(self) -> Metadata: ...
    def close(self) -> None: ...
    def _cleanup_stale_buffers(self) -> None: ...
    def _make_key(self, key: str, from_stage: str, to_stage: str) -> str: ...
    def _notify_listener(self, notify_addr: str) -> None: ...


class SharedMemoryConnector(Protocol):
    _pending_keys_lock: threading.Lock

    def deserialize_obj(self, data: bytes) -> object: ...


class PayloadStoreConnector(Protocol):
    store: Any


class ChunkAdapter(Protocol):
    connector: object
    _pending_save_reqs: deque[dict[str, str]]
    _save_cond: threading.Condition

    def cleanup_sender(self, external_req_id: str) -> None: ...


class OmniRequest(Request, Protocol):
    external_req_id: str
    sampling_params: Any


class OmniScheduler(Protocol):
    vllm_config: Any
    requests: Mapping[str, OmniRequest]
    chunk_transfer_adapter: ChunkAdapter
    input_coordinator: Any
    _latest_omni_connector_output: Any

    def finish_requests(self, request_ids: str, finished_status: object) -> object: ...


class StageCore(Protocol):
    scheduler: OmniScheduler

    def collective_rpc(self, method: object, *, args: tuple[object, ...]) -> object: ...


class StageCoreClient(Protocol):
    stage_type: str

    def call_utility_async(self, method: str, *args: object) -> Awaitable[object]: ...
    def collective_rpc_async(self, method: str, *, args: tuple[object, ...]) -> Awaitable[object]: ...


class StagePool(Protocol):
    stage_type: str
    clients: Sequence[StageCoreClient | None]

    def _infer_audio_sample_rate(self, mm_output: dict[str, object]) -> int: ...


class Orchestrator(Protocol):
    request_states: Mapping[str, Any]
    stage_pools: Sequence[StagePool]
    # 0.18 has these in place of the pools.
    stage_clients: Sequence[StageCoreClient]
    _companion_map: Mapping[str, Mapping[str, str]]
