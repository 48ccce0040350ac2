"""The wrappers on the connector. `dcp.block-mapping` and `dcp.tp-mapping` share them, each for its scope.

The prefill side's code and the messages between the two sides stay stock.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.connectors.ascend_mooncake import params, tasks
from kv_patches.connectors.ascend_mooncake.puller import Puller, Scope
from kv_patches.connectors.refusals import REFUSED
from kv_patches.dcp.layout import Unservable
from kv_patches.runtime import Hook, members, own_class, with_arguments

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
    "KVCacheRecvingThread._clear_failed_recv_request(request_id)"
    " | MooncakeConnectorWorker.get_transfer_results()",
    "KVCacheTaskTracker.reqs_to_process",
    "KVCacheTaskTracker.update_done_task_count(request_id)",
    "MooncakeConnectorScheduler.update_state_after_alloc(request, blocks, num_external_tokens)",
    "MooncakeConnectorMetadata.add_new_req(request_id, local_block_ids, num_external_tokens, "
    "kv_transfer_params, ...)",
    "ReqMeta.local_full_block_ids",
    "ReqMeta.remote_dcp_size",
    "GroupPull.is_group_transfer_end",
    "transfer_groups_need_independent_block_ids(kv_group2layeridx, block_size_scale)",
)

_PLANNING_ERRORS = (AssertionError, ArithmeticError, LookupError, NotImplementedError, TypeError, ValueError)

_scopes: set[Scope] = set()


def hook(scope: Scope) -> Hook:
    module = "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_connector"
    return Hook(module, functools.partial(_apply, scope), _SEAMS)


def _apply(scope: Scope, module: ModuleType) -> None:
    if not _scopes:
        worker, thread = (
            own_class(module, "MooncakeConnectorWorker"),
            own_class(module, "KVCacheRecvingThread"),
        )
        scheduler = own_class(module, "MooncakeConnectorScheduler")
        for owner, method, wrapper in (
            (worker, "_build_kv_group2layeridx", _name_state_groups),
            (worker, "register_kv_caches", functools.partial(_start_up, module)),
            (worker, "start_load_kv", _start_load_kv),
            (thread, "_transfer_kv_cache_all_groups", _check_rows),
            (thread, "_mark_failed_recv_request", _fail_the_requests_blocks),
            (thread, "_send_done_signal_to_free_remote_port", _release_unread_ports),
            (thread, "_get_remote_socket", _never_linger),
            (scheduler, "update_state_after_alloc", _pass_incomplete_params_on),
            (own_class(module, "MooncakeConnectorMetadata"), "add_new_req", _allow_missing_params),
        ):
            wrapt.wrap_function_wrapper(owner, method, wrapper)
    _scopes.add(scope)


def _is_another_connector(instance: Any) -> bool:
    """vllm-ascend derives connectors that stage KV elsewhere, and the planner does not know their memory."""
    return (
        len({cls.__module__ for cls in type(instance).__mro__ if cls.__module__.startswith("vllm_ascend.")})
        > 1
    )


def _name_state_groups(wrapped: Callable[..., Any], worker: Any, args: Any, kwargs: Any) -> Any:
    """0.35 hands its connector a subclass of MambaSpec, which the connector then looks for by name."""
    groups = wrapped(*args, **kwargs)
    for described, _ in () if _is_another_connector(worker) else groups.values():
        if described["kv_cache_spec_type"] == "LegacyMambaSpec":
            described["kv_cache_spec_type"] = "MambaSpec"
    return groups


def _start_up(module: ModuleType, wrapped: Callable[..., Any], worker: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    if worker.kv_recv_thread is not None and not _is_another_connector(worker):
        worker.kv_patches_puller = Puller(module, worker, _scopes)
        worker.kv_patches_puller.start_up()


@with_arguments
def _start_load_kv(wrapped: Callable[..., Any], worker: Any, metadata: Any) -> None:
    if not metadata.requests or not hasattr(worker, "kv_patches_puller"):
        wrapped(metadata)
        return

    puller = worker.kv_patches_puller
    wrapped(_replace(metadata, requests={}))
    for request_id, meta in metadata.requests.items():
        # From 0.27, a virtual request has no prefill server.
        if getattr(meta, "do_virtual", False) or not puller.start(request_id, meta):
            try:
                wrapped(
                    _replace(metadata, requests={request_id: meta}, reqs_in_batch=set(), requests_to_send={})
                )
            except _PLANNING_ERRORS as error:
                puller.refuse(request_id, meta, f"the stock planner cannot serve its layout: {error!r}")


def _replace(metadata: Any, **changes: Any) -> Any:
    """`copy.copy` would take a third as long as planning a short prompt."""
    other = object.__new__(type(metadata))
    other.__dict__ = metadata.__dict__ | changes
    return other


@with_arguments
def _check_rows(wrapped: Callable[..., Any], thread: Any, req_meta: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(req_meta["local_block_ids"], tasks.Rows) and any(req_meta["local_block_ids"]):
        try:
            tasks.check_prefill_rows(thread, req_meta)
        except Unservable as reason:
            if thread.tp_rank == 0 and req_meta["shard_idx"] == 0:
                REFUSED.record("%s", reason)
            raise
    return wrapped(req_meta, *args, **kwargs)


@with_arguments
def _fail_the_requests_blocks(
    wrapped: Callable[..., Any], thread: Any, request_id: str, local_block_ids: Any
) -> None:
    """Stock reports the task's first list of rows, which can be empty or name another request's blocks."""
    if isinstance(local_block_ids, tasks.Rows):
        local_block_ids = ([block for table in local_block_ids.new_blocks for block in table],)
    wrapped(request_id, local_block_ids)


@with_arguments
def _release_unread_ports(
    wrapped: Callable[..., Any],
    thread: Any,
    request_id: str,
    remote_host: str,
    remote_port_send_num: dict[int, Any],
) -> None:
    """A plan leaves no port unvisited, and stock would keep a note of the request for ever."""
    ports = (remote_port_send_num or {}).values()
    if not all(isinstance(port, dict) and port["num"] for port in ports):
        wrapped(request_id, remote_host, remote_port_send_num)


def _never_linger(wrapped: Callable[..., Any], thread: Any, args: Any, kwargs: Any) -> Any:
    """Closing a socket whose message nobody took would block one of the thread's 32 workers for ever."""
    socket = wrapped(*args, **kwargs)
    socket.linger = 0
    return socket


@with_arguments
def _pass_incomplete_params_on(
    wrapped: Callable[..., Any], scheduler: Any, request: Any, blocks: Any, num_external_tokens: int
) -> None:
    """Stock asserts on them, or leaves the request waiting. Only a worker can report a load error."""
    given = request.kv_transfer_params
    pulls = given and given.get("do_remote_prefill") and not given.get("do_virtual")
    # With no tokens to load and no address, the parameters may be another connector's.
    ours = pulls and (num_external_tokens > 0 or all(name in given for name in params.ADDRESS))
    if ours and not _is_another_connector(scheduler):
        for name in params.REQUIRED:
            given.setdefault(name, None)
        given["remote_block_ids"] = given["remote_block_ids"] or [[]]
    wrapped(request, blocks, num_external_tokens)


@with_arguments
def _allow_missing_params(
    wrapped: Callable[..., Any],
    metadata: Any,
    request_id: str,
    local_block_ids: Any,
    num_external_tokens: int,
    kv_transfer_params: Any,
    *rest: Any,
    **named: Any,
) -> None:
    """A request that is rejected before allocation comes here with its parameters unchecked."""
    complete = dict.fromkeys(params.REQUIRED) | kv_transfer_params
    wrapped(request_id, local_block_ids, num_external_tokens, complete, *rest, **named)
