"""The connector's objects, as far as the rules use them. The adapter declares each attribute as a seam."""

from concurrent.futures import Executor
from typing import Any, Protocol


class LayerwiseMeta(Protocol):
    """The connector's `ReqMeta`: a load on the decode side, and a chunk to send on the prefill side."""

    local_block_ids: list[list[int]]
    local_computed_tokens: int
    remote_cache_tokens: int
    chunk_finish: bool
    do_virtual: bool
    remote_engine_id: str
    remote_host: str
    remote_port: int
    remote_te_rpc_port: int
    trans_count: list[int]


class LayerwiseStep(Protocol):
    requests: dict[str, LayerwiseMeta]


class LayerwiseHalf(Protocol):
    vllm_config: Any
    block_size: list[int]
    executor: Executor
    metaserver_client: object
    _reqs_need_send_layerwise: dict[str, object]


class LayerWriter(Protocol):
    vllm_config: Any
    engine: Any
    send_queue: object


class SignalListener(Protocol):
    task_tracker: dict[str, object]
    """The requests for which some of the signals have come."""


class LayerwiseWorker(Protocol):
    vllm_config: Any
    side_channel_host: str
    handshake_port: int
    request_map: dict[str, str]
    remote_layer_metadata: dict[str, dict[int, object]]
    kv_recv_layer_thread: SignalListener
    """None on a prefill server."""
    kv_send_layer_thread: LayerWriter
    """None on a decode server."""
