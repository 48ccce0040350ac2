"""The connector's objects, as far as the adapter uses them. What only some releases have is in `releases`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypedDict

BlockIds = Sequence[Sequence[int]]
TransferGroups = Mapping[int, tuple[dict[str, Any], list[int]]]
"""The connector's description of each transfer group, and the indices of its layers."""
ByEngineAndPort = Mapping[str, dict[int, list[list[int]]]]


class ReqMeta(Protocol):
    """The `remote_*` fields are the request's `kv_transfer_params` as they came. `params` checks them."""

    local_block_ids: BlockIds
    local_full_block_ids: BlockIds
    num_computed_tokens: int
    num_external_tokens: int
    num_prompt_blocks: object
    remote_block_ids: BlockIds
    remote_block_size: int | None
    remote_engine_id: str
    remote_host: str
    remote_multi_nodes_meta_mapping: Mapping[str, Mapping[str, Any]] | None
    remote_port: int
    remote_ptp_size: int | None
    remote_pcp_size: int
    remote_request_id: str


class StepMetadata(Protocol):
    requests: dict[str, ReqMeta]


class QueuedTask(TypedDict):
    """What the receiving thread makes of the arguments of `add_request`."""

    request_id: str
    remote_request_id: str
    local_block_ids: Any
    """Rows by cache group, or up to 0.20 in one list."""
    remote_block_ids: BlockIds
    local_block_ids_replicate_k: BlockIds
    remote_block_ids_replicate_k: BlockIds
    group_pulls: list[Any]
    remote_engine_id: str
    remote_host: str
    remote_handshake_port: int
    remote_port_send_num: dict[int, object] | None
    all_task_done: bool
    shard_idx: int


class TaskTracker(Protocol):
    reqs_to_process: set[str]
    finished_requests: set[str]
    done_task_lock: threading.Lock

    def update_done_task_count(self, request_id: str) -> None: ...


class AnsweringThread(Protocol):
    metadata: Any
    task_tracker: TaskTracker


class PullingHalf(Protocol):
    """The scheduler half of `MooncakeConnectorV1`, or of the hybrid connector."""

    vllm_config: Any
    block_size: int
    _reqs_need_recv: dict[str, tuple[object, ...]]


class ReceivingThread(Protocol):
    """The connector's receiving thread, with the attributes of both its flat and its grouped form."""

    tp_rank: int
    block_size: int
    is_hma_required: bool
    enable_sfa_dcp_replicated_indexer: bool
    block_size_scale: list[list[int]]
    remote_poller: Any
    engine: Any
    local_engine_id: str
    remote_te_port: Mapping[str, Mapping[int, int]]
    task_tracker: TaskTracker
    kv_group2layeridx: TransferGroups
    block_stride_per_addr: list[list[int]]
    remote_metadata_lock: threading.Lock
    kv_caches_base_addr: ByEngineAndPort
    remote_block_size_scale: ByEngineAndPort
    remote_block_stride_per_addr: ByEngineAndPort
    add_request: Callable[..., None]

    def _get_remote_metadata(self, remote_host: str, remote_handshake_port: int) -> None: ...


class CacheSpec(Protocol):
    block_size: int


class ConnectorWorker(Protocol):
    vllm_config: Any
    tp_rank: int
    tp_size: int
    dcp_size: int
    pcp_rank: int
    pcp_size: int
    block_size: int
    use_sparse: bool
    num_key_value_heads: int
    block_len: list[int]
    kv_caches: Mapping[str, Sequence[Any]]
    kv_cache_config: Any
    kv_recv_thread: ReceivingThread
    """None on a prefill server, which gets no `Puller`."""
    kv_group2layeridx: TransferGroups
    block_size_scale: list[list[int]]
    block_len_per_addr: list[list[int]]
    block_stride_per_addr: list[list[int]]
    block_shape_per_addr: list[list[Sequence[int]]]
    _prefill_tp_size: int
    _prefill_pp_size: int
    _decode_tp_size: int
    _is_hma_required: bool
    _get_remote_ranks_for_req: Callable[..., list[list[int]]]
    _get_remote_host_info_by_port: Callable[..., tuple[str, str]]

    def _get_layer_spec(self, layer_name: str) -> CacheSpec: ...
    def _get_attention_group_num_key_value_heads(self, group_spec: dict[str, Any]) -> int: ...
    def _get_selected_pcp_rank(self, req_id: str, pcp_size: int) -> int: ...
