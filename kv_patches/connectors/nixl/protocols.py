"""vLLM's NIXL connector, as far as the patches use it."""

import queue
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Protocol

from kv_patches.transfer.handoff.prompts import HandedRequest

Tables = Sequence[Sequence[int]]
"""Block ids, by cache group."""
Registration = dict[str, Any]
"""What a decode rank of the push connector sends to have its blocks written."""
AgentName = str | bytes
RankKey = int | tuple[int, int]
"""A TP rank, or from 0.26 a PP rank and a TP rank."""
Handles = dict[str, list[object]]
"""NIXL's transfer handles, by request."""
IN_PROGRESS, DONE = "PROC", "DONE"
"""NIXL's states of a transfer that has not failed."""


class RemoteKV(Protocol):
    block_ids: Tables
    engine_id: str
    request_id: str
    host: str
    port: int


class NixlLoad(Protocol):
    local_block_ids: Tables
    """Empty if it only tells the prefill server to free its blocks."""
    local_physical_block_ids: Tables
    """The same, as the attention kernel splits them."""
    tp_size: int
    remote: RemoteKV


class NixlStep(Protocol):
    reqs_to_recv: dict[str, NixlLoad]
    reqs_to_send: dict[str, float]
    heartbeat_by_engine: Mapping[str, object]
    push_registrations: dict[str, Registration]
    push_finished_blocks: Mapping[str, object]


class RemoteRank(Protocol):
    """What a handshake tells about one rank of a prefill server."""

    engine_id: str
    agent_metadata: bytes
    kv_cache_layout: str
    block_size: int


class NixlAgent(Protocol):
    def check_remote_metadata(self, agent: AgentName) -> bool: ...
    def check_xfer_state(self, handle: object) -> str: ...
    def make_prepped_xfer(self, *descriptors: object) -> object: ...
    def transfer(self, handle: object) -> str: ...
    def remove_remote_agent(self, agent: AgentName) -> None: ...
    def release_dlist_handle(self, handle: object) -> None: ...
    def release_xfer_handle(self, handle: object) -> None: ...
    def send_notif(self, remote_agent_name: AgentName, notif_msg: bytes) -> None: ...


class NixlScheduler(Protocol):
    """The connector's half in the scheduler."""

    vllm_config: Any
    kv_cache_config: Any
    block_size: int
    blocks_per_sw: list[int]
    use_host_buffer: bool
    _is_hma_required: bool
    _reqs_need_recv: dict[str, tuple[HandedRequest, Tables]]
    _heartbeat_interval: float
    _last_heartbeat_time: float
    _push_pending_registrations: dict[str, Registration]


class NixlWorker(Protocol):
    engine_id: str
    block_size: int
    backend_name: str
    world_size: int
    use_mla: bool
    enable_permute_local_kv: bool
    device_kv_caches: dict[str, Any]
    host_xfer_buffers: dict[str, Any]
    _has_mamba: bool
    device_id: int
    use_host_buffer: bool
    vllm_config: Any
    nixl_wrapper: NixlAgent
    transfer_topo: Any
    dst_num_blocks: dict[str, int]
    dst_xfer_side_handles: dict[str, dict[int, object]]
    _tp_size: dict[str, int]
    _block_size: dict[str, int]
    _physical_blocks_per_logical_kv_block: int
    _remote_agents: dict[str, dict[RankKey, AgentName]]
    _engine_ttl: float
    _engine_last_active: dict[str, float]
    _handshake_initiation_executor: Executor
    _handshake_futures: dict[str, object]
    _handshake_lock: threading.RLock
    _recving_metadata: dict[str, NixlLoad]
    _recving_transfers: Handles
    _failed_recv_reqs: queue.Queue[str] | set[str]
    _reqs_to_send: dict[str, float]
    _reqs_to_process: set[str]
    consumer_notification_counts_by_req: dict[str, int]
    kv_cache_config: Any
    # The push connector's.
    _sending_transfers: Handles
    _pending_d_registrations: dict[str, Registration]
    _finished_blocks_inbox: queue.Queue[object]
    _push_writer_wake: threading.Event

    def _background_nixl_handshake(self, req_id: str, remote_engine_id: str, meta: NixlLoad) -> None: ...
    def _cleanup_remote_engine(self, engine_id: str, *, log_eviction: bool) -> None: ...
