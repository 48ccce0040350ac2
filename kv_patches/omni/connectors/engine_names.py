"""Where vllm-omni keeps its connectors, and what the patches use of them."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

PACKAGE = "vllm_omni.distributed.omni_connectors"
TRANSFER_ENGINE = f"{PACKAGE}.connectors.mooncake_transfer_engine_connector"
SHARED_MEMORY = f"{PACKAGE}.connectors.shm_connector"
STORE = f"{PACKAGE}.connectors.mooncake_store_connector"

TE = "MooncakeTransferEngineConnector"
SHM = "SharedMemoryConnector"
STORE_CONNECTOR = "MooncakeStoreConnector"

MANY_SENDERS_UPSTREAM = "https://github.com/vllm-project/vllm-omni/pull/2731"

Metadata = dict[str, Any]
PutResult = tuple[bool, int, Metadata | None]
GetResult = tuple[object, int] | None
Put = Callable[..., PutResult]
Get = Callable[..., GetResult]


class ManagedBuffer(Protocol):
    def release(self) -> None: ...


class PoolEntry(NamedTuple):
    """The fields of the plain tuple that a transfer-engine sender keeps for each payload."""

    addresses: list[int]
    lengths: list[int]
    buffer: ManagedBuffer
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
    zmq_ctx: Any
    _closed: bool
    _bind_error: Exception | None
    _req_local: threading.local
    _local_buffers: dict[str, tuple[Any, ...]]
    _local_buffers_lock: threading.Lock
    _sender_endpoints: dict[int, tuple[str, int]]

    def cleanup(self, request_id: str) -> None: ...
    def _make_key(self, key: str, from_stage: str, to_stage: str) -> str: ...
    def _notify_listener(self, notify_addr: str) -> None: ...
    def _query_metadata_at(self, get_key: str, host: str, port: int) -> Metadata | None: ...
    def _query_metadata_from_sender(self, get_key: str) -> Metadata | None: ...


class SharedMemoryConnector(Protocol):
    _pending_keys: set[str] | dict[str, None]
    _pending_keys_lock: threading.Lock

    def deserialize_obj(self, data: bytes) -> object: ...


def pool_keys(connector: TransferEngineConnector, containing: str) -> list[str]:
    with connector._local_buffers_lock:
        return [key for key in connector._local_buffers if containing in key]
