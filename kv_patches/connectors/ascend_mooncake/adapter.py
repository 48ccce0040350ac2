"""The wrappers on the connector. `dcp.block-mapping` and `dcp.tp-mapping` share them, each for its scope.

The prefill side's code and the messages between the two sides stay stock.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, TypeVar

from kv_patches.connectors import load_failures
from kv_patches.connectors.ascend_mooncake import params, releases, tasks
from kv_patches.connectors.ascend_mooncake.protocols import (
    BlockIds,
    ConnectorWorker,
    QueuedTask,
    ReceivingThread,
    ReqMeta,
    StepMetadata,
    TransferGroups,
)
from kv_patches.connectors.ascend_mooncake.puller import Puller, Scope
from kv_patches.connectors.refusals import REFUSED
from kv_patches.dcp.layout import Unservable
from kv_patches.runtime import Hook, members, own_class, state_of, wrap

CONNECTOR = "MooncakeConnectorV1"

_SEAMS = (
    *members(
        "MooncakeConnectorWorker",
        "start_load_kv(metadata)",
        "register_kv_caches(kv_caches)",
        "_build_kv_group2layeridx()",
        "_get_layer_spec(layer_name)",
        "_get_attention_group_num_key_value_heads(group_spec)",
        "_get_remote_ranks_for_req(req_id, prefill_tp_size, num_key_value_heads, tp_num_need_pulls, use_mla)",
        "_get_remote_host_info_by_port(base_port, remote_handshake_port, remote_host, remote_engine_id, "
        "remote_multi_nodes_meta_mapping)",
        "tp_rank",
        "tp_size",
        "dcp_size",
        "pcp_size",
        "pcp_rank",
        "block_size",
        "kv_cache_config",
        "kv_recv_thread",
        "_prefill_tp_size",
        "_prefill_pp_size",
        "_decode_tp_size",
        "_is_hma_required",
        "kv_group2layeridx",
        "block_size_scale",
        "block_shape_per_addr",
        "block_len_per_addr",
        "block_stride_per_addr",
    ),
    *members(
        "KVCacheRecvingThread",
        "add_request(request_id, remote_request_id, local_block_ids, remote_block_ids, group_pulls, "
        "remote_engine_id, remote_host, remote_handshake_port, remote_block_size, remote_port_send_num, "
        "num_computed_tokens, all_task_done, shard_idx, local_block_ids_replicate_k, "
        "remote_block_ids_replicate_k)",
        "_transfer_kv_cache_all_groups(req_meta)",
        "_mark_failed_recv_request(request_id, local_block_ids)",
        "_send_done_signal_to_free_remote_port(request_id, remote_host, remote_port_send_num)",
        "_get_remote_metadata(remote_host, remote_handshake_port)",
        "_get_remote_socket(remote_host, remote_handshake_port)",
        "tp_rank",
        "task_tracker",
        "is_hma_required",
        "block_size",
        "kv_group2layeridx",
        "block_stride_per_addr",
        "remote_metadata_lock",
        "kv_caches_base_addr",
        "remote_block_size_scale",
        "remote_block_stride_per_addr",
    ),
    *releases.SEAMS,
    "vllm.v1.kv_cache_interface:KVCacheConfig.needs_kv_cache_zeroing",
    "vllm.v1.request:Request.kv_transfer_params",
    "MooncakeConnectorMetadata.requests",
    "MooncakeConnectorMetadata.reqs_in_batch",
    "MooncakeConnectorMetadata.requests_to_send",
    "KVCacheTaskTracker.reqs_to_process",
    "KVCacheTaskTracker.update_done_task_count(request_id)",
    "MooncakeConnectorScheduler.update_state_after_alloc(request, blocks, num_external_tokens)",
    "MooncakeConnectorMetadata.add_new_req(request_id, local_block_ids, num_external_tokens, "
    "kv_transfer_params, ...)",
    *members("ReqMeta", *ReqMeta.__annotations__, "remote_dcp_size"),
    "GroupPull.is_group_transfer_end",
    "transfer_groups_need_independent_block_ids(kv_group2layeridx, block_size_scale)",
)

_PLANNING_ERRORS = (AssertionError, ArithmeticError, LookupError, NotImplementedError, TypeError, ValueError)

_LINGER_MS = 60_000

_scopes: set[Scope] = set()

Metadata = TypeVar("Metadata")


class _RequestWithParams(Protocol):
    kv_transfer_params: dict[str, Any] | None


class _ZmqContext(Protocol):
    def term(self) -> None: ...


class _ZmqSocket(Protocol):
    linger: int
    context: _ZmqContext


def hooks(scope: Scope) -> tuple[Hook, ...]:
    return (
        Hook(releases.MODULE, functools.partial(_apply, scope), _SEAMS),
        *load_failures.hooks(releases.MODULE, "MooncakeConnector"),
        *releases.HOOKS,
    )


def _apply(scope: Scope, module: ModuleType) -> None:
    if not _scopes:
        worker = own_class(module, "MooncakeConnectorWorker")
        thread = own_class(module, "KVCacheRecvingThread")
        wrap(worker, "_build_kv_group2layeridx", _name_state_groups)
        wrap(worker, "register_kv_caches", _start_up)
        wrap(worker, "start_load_kv", _start_load_kv)
        wrap(thread, "_transfer_kv_cache_all_groups", _check_rows)
        wrap(thread, "_mark_failed_recv_request", _fail_the_requests_blocks)
        wrap(thread, "_send_done_signal_to_free_remote_port", _release_unread_ports)
        wrap(thread, "_get_remote_socket", _linger_in_the_background)
        wrap(own_class(module, "MooncakeConnectorScheduler"), "update_state_after_alloc", _pass_params_on)
        wrap(own_class(module, "MooncakeConnectorMetadata"), "add_new_req", _allow_missing_params)
    _scopes.add(scope)


def _is_another_connector(instance: object) -> bool:
    """vllm-ascend derives connectors that stage KV elsewhere, and the planner does not know their memory."""
    modules = {cls.__module__ for cls in type(instance).__mro__}
    return sum(module.startswith("vllm_ascend.") for module in modules) > 1


def _name_state_groups(describe: Callable[[], TransferGroups], worker: ConnectorWorker) -> TransferGroups:
    """0.35 hands its connector a subclass of MambaSpec, which the connector then looks for by name."""
    groups = describe()
    for described, _ in () if _is_another_connector(worker) else groups.values():
        if described["kv_cache_spec_type"] == "LegacyMambaSpec":
            described["kv_cache_spec_type"] = "MambaSpec"
    return groups


def _make_puller(worker: ConnectorWorker) -> Puller | None:
    if worker.kv_recv_thread is None or _is_another_connector(worker):
        return None
    return Puller(worker, _scopes)


def _start_up(register: Callable[[], None], worker: ConnectorWorker) -> None:
    register()
    if puller := state_of(worker, _make_puller):
        puller.start_up()


def _start_load_kv(
    start: Callable[[StepMetadata], None], worker: ConnectorWorker, metadata: StepMetadata
) -> None:
    if not metadata.requests or (puller := state_of(worker, _make_puller)) is None:
        start(metadata)
        return

    start(_replace(metadata, requests={}))
    for request_id, meta in metadata.requests.items():
        if releases.is_virtual(meta) or not puller.start(request_id, meta):
            alone = _replace(metadata, requests={request_id: meta}, reqs_in_batch=set(), requests_to_send={})
            try:
                _queue_all_or_none(worker.kv_recv_thread, functools.partial(start, alone))
            except _PLANNING_ERRORS as error:
                puller.refuse(request_id, meta, f"the stock planner cannot serve its layout: {error!r}")


def _queue_all_or_none(thread: ReceivingThread, plan: Callable[[], None]) -> None:
    """A refused request's blocks are freed at once, so no task of a plan that fails halfway may run."""
    planned: list[Callable[[], None]] = []

    def hold(add: Callable[..., None], *args: object, **kwargs: object) -> None:
        planned.append(functools.partial(add, *args, **kwargs))

    with wrap(thread, "add_request", hold):
        plan()
    for add in planned:
        add()


def _replace(metadata: Metadata, **changes: object) -> Metadata:
    """`copy.copy` would take a third as long as planning a short prompt."""
    other = object.__new__(type(metadata))
    other.__dict__ = metadata.__dict__ | changes
    return other


def _check_rows(read: Callable[[QueuedTask], None], thread: ReceivingThread, req_meta: QueuedTask) -> None:
    rows = req_meta["local_block_ids"]
    if isinstance(rows, tasks.DestinationRows) and any(rows):
        try:
            tasks.check_prefill_rows(thread, req_meta, rows.pair)
        except Unservable as reason:
            if thread.tp_rank == 0 and req_meta["shard_idx"] == 0:
                REFUSED.record("%s", reason)
            raise
    read(req_meta)


def _fail_the_requests_blocks(
    fail: Callable[[str, BlockIds], None], thread: ReceivingThread, request_id: str, local_block_ids: BlockIds
) -> None:
    """Stock reports the task's first list of rows, which can be empty or name another request's blocks."""
    if isinstance(local_block_ids, tasks.DestinationRows):
        blocks = {block for table in local_block_ids.new_blocks for block in table}
        local_block_ids = (sorted(blocks - {load_failures.NULL_BLOCK}),)
    fail(request_id, local_block_ids)


def _release_unread_ports(
    release: Callable[[str, str, object], None],
    thread: ReceivingThread,
    request_id: str,
    remote_host: str,
    remote_port_send_num: dict[int, object] | None,
) -> None:
    """A plan leaves no port unvisited, and stock would keep a note of the request for ever."""
    ports = (remote_port_send_num or {}).values()
    if not all(isinstance(port, dict) and port["num"] for port in ports):
        release(request_id, remote_host, remote_port_send_num)


def _linger_in_the_background(get_socket: Callable[[], _ZmqSocket], thread: ReceivingThread) -> _ZmqSocket:
    """The end of a socket's context waits until its last message is taken, in one of the thread's 32 workers.

    That is for ever if nobody listens. A prefill server that is merely slow must still get its done signal.
    """
    socket = get_socket()
    if socket.linger != _LINGER_MS:
        socket.linger = _LINGER_MS
        end_context = threading.Thread(target=socket.context.term, daemon=True)
        weakref.finalize(socket, end_context.start).atexit = False
    return socket


def _pass_params_on(
    admit: Callable[[_RequestWithParams, object, int], None],
    scheduler: object,
    request: _RequestWithParams,
    blocks: object,
    num_external_tokens: int,
) -> None:
    """Stock asserts on incomplete ones, or leaves the request waiting. Only a worker can fail a load."""
    given = request.kv_transfer_params
    if given and given.get("do_remote_prefill") and not given.get("do_virtual"):
        # With no tokens to load and no address, the parameters may be another connector's.
        ours = num_external_tokens > 0 or all(name in given for name in params.ADDRESS)
        if ours and not _is_another_connector(scheduler):
            for name in params.REQUIRED:
                given.setdefault(name, None)
            given["remote_block_ids"] = given["remote_block_ids"] or [[]]
    admit(request, blocks, num_external_tokens)


def _allow_missing_params(
    add: Callable[[str, BlockIds, int, dict[str, Any]], None],
    metadata: StepMetadata,
    request_id: str,
    local_block_ids: BlockIds,
    num_external_tokens: int,
    kv_transfer_params: dict[str, Any],
) -> None:
    """A request that is rejected before allocation comes here with its parameters unchecked."""
    add(request_id, local_block_ids, num_external_tokens, dict.fromkeys(params.REQUIRED) | kv_transfer_params)
