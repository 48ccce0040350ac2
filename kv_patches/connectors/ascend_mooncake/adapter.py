"""The wrappers on the connector. `dcp.block-mapping` and `dcp.tp-mapping` share them, each for its scope.

The prefill side's code and the messages between the two sides stay stock.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, TypeVar

from kv_patches.connectors.ascend_mooncake import flat_thread, grouped_thread, params, releases
from kv_patches.connectors.ascend_mooncake.protocols import (
    BlockIds,
    ConnectorWorker,
    ReceivingThread,
    StepMetadata,
    ZmqSocket,
)
from kv_patches.connectors.ascend_mooncake.puller import Puller, Scope
from kv_patches.runtime import Hook, members, own_class, state_of, wrap
from kv_patches.transfer import ascend_timeouts, load_failures

CONNECTOR = "MooncakeConnectorV1"

_SEAMS = (
    *members(
        "MooncakeConnectorWorker",
        "start_load_kv(metadata)",
        "register_kv_caches(kv_caches)",
        "_get_remote_host_info_by_port(base_port, remote_handshake_port, remote_host, remote_engine_id, "
        "remote_multi_nodes_meta_mapping)",
        "vllm_config",
        "tp_rank",
        "tp_size",
        "dcp_size",
        "pcp_size",
        "pcp_rank",
        "block_size",
        "use_sparse",
        "kv_caches",
        "kv_recv_thread",
        "_prefill_tp_size",
        "_prefill_pp_size",
        "_decode_tp_size",
    ),
    *members(
        "KVCacheRecvingThread",
        "_send_done_signal_to_free_remote_port(request_id, remote_host, remote_port_send_num)",
        "_get_remote_socket(remote_host, remote_handshake_port)",
        "task_tracker",
    ),
    "vllm.v1.request:Request.kv_transfer_params",
    "MooncakeConnectorMetadata.requests",
    "MooncakeConnectorMetadata.reqs_in_batch",
    "MooncakeConnectorMetadata.requests_to_send",
    "KVCacheTaskTracker.reqs_to_process",
    "KVCacheTaskTracker.update_done_task_count(request_id)",
    "MooncakeConnectorScheduler.update_state_after_alloc(request, blocks, num_external_tokens)",
    "MooncakeConnectorMetadata.add_new_req(request_id, local_block_ids, num_external_tokens, "
    "kv_transfer_params, ...)",
    *members("ReqMeta", *params.ADDRESS, "remote_dcp_size", "remote_pcp_size", "num_prompt_blocks"),
)
_REJECTION_SEAMS = members("MooncakeConnectorScheduler", "request_finished(request, ...)", "_reqs_need_recv")

_PLANNING_ERRORS = (AssertionError, ArithmeticError, LookupError, NotImplementedError, TypeError, ValueError)

_LINGER_MS = 60_000

_scopes: set[Scope] = set()

Metadata = TypeVar("Metadata")


class _RequestWithParams(Protocol):
    request_id: str
    kv_transfer_params: dict[str, Any] | None


class _ConnectorScheduler(Protocol):
    _reqs_need_recv: dict[str, tuple[object, ...]]


def hooks(scope: Scope) -> tuple[Hook, ...]:
    return (
        Hook(releases.MODULE, functools.partial(_apply, scope), _SEAMS),
        grouped_thread.HOOK,
        flat_thread.HOOK,
        Hook(releases.MODULE, _release_on_rejection, _REJECTION_SEAMS, when=releases.FORGETS_REJECTIONS),
        *load_failures.hooks(releases.MODULE, "MooncakeConnector"),
        ascend_timeouts.HOOK,
        *releases.HOOKS,
    )


def _apply(scope: Scope, module: ModuleType) -> None:
    if not _scopes:
        worker = own_class(module, "MooncakeConnectorWorker")
        thread = own_class(module, "KVCacheRecvingThread")
        wrap(worker, "register_kv_caches", _start_up)
        wrap(worker, "start_load_kv", _start_load_kv)
        wrap(thread, "_send_done_signal_to_free_remote_port", _release_unread_ports)
        wrap(thread, "_get_remote_socket", _linger_in_the_background)
        wrap(own_class(module, "MooncakeConnectorScheduler"), "update_state_after_alloc", _pass_params_on)
        wrap(own_class(module, "MooncakeConnectorMetadata"), "add_new_req", _allow_missing_params)
    _scopes.add(scope)


def _make_puller(worker: ConnectorWorker) -> Puller | None:
    if worker.kv_recv_thread is None or releases.is_another_connector(worker):
        return None
    tasks = flat_thread.FlatTasks if releases.has_flat_thread(worker) else grouped_thread.GroupedTasks
    return Puller(worker, tasks(worker), _scopes)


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


def _linger_in_the_background(get_socket: Callable[[], ZmqSocket], thread: ReceivingThread) -> ZmqSocket:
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
        if ours and not releases.is_another_connector(scheduler):
            for name in params.REQUIRED:
                given.setdefault(name, None)
            given["remote_block_ids"] = given["remote_block_ids"] or [[]]
    admit(request, blocks, num_external_tokens)


@functools.cache
def _release_on_rejection(module: ModuleType) -> None:
    """A request that ends before allocation becomes a load of nothing, which releases its prefill server."""

    def finish(
        inner: Callable[[_RequestWithParams], object],
        scheduler: _ConnectorScheduler,
        request: _RequestWithParams,
    ) -> object:
        answer, given = inner(request), request.kv_transfer_params
        is_unread = isinstance(given, dict) and given.get("do_remote_prefill")
        if given and is_unread and all(name in given for name in params.ADDRESS):
            scheduler._reqs_need_recv[request.request_id] = (request, *releases.no_blocks(scheduler), 0)
            given["do_remote_prefill"] = False
        return answer

    wrap(own_class(module, "MooncakeConnectorScheduler"), "request_finished", finish)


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


ROWS = ()
