"""Reports Mooncake's failed pulls.

Symptom: when the prefill server fails or dies, requests on the decode server hang for ever and
keep their blocks.

Cause: the connector only logs a pull that fails, whether the prefill worker answers with an error,
leaves the request out of its answer or cannot be found. It takes a dead worker for a slow one.

Rule: every prefill worker that is asked for a request settles it once, as a success or a failure.
The load is finished when the last has settled, since until then one may still write to the blocks.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.connectors import cache_groups
from kv_patches.connectors.unreported import Unreported
from kv_patches.runtime import VLLM, Hook, Patch, defines, logger, mentions, own_class, with_arguments

MODULE = "vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector"
WORKER = "MooncakeConnectorWorker"
REPORTS_FAILURES = defines(f"{MODULE}:{WORKER}._handle_failed_recv")

_unsettled: ContextVar[dict[str, Any]] = ContextVar("unsettled")
"""In the task that talks to one prefill worker: the pulls that it has not settled."""


def _reports_failures(worker: Any) -> bool:
    """From 0.30 the connector reports most failures itself."""
    return hasattr(worker, "_handle_failed_recv")


def _groups(pull: Any) -> list[list[int]]:
    """0.18 has one flat list."""
    blocks = pull.local_block_ids
    return [blocks] if blocks and isinstance(blocks[0], int) else blocks


def _settle_as_failed(worker: Any, pull: Any) -> None:
    if _unsettled.get({}).pop(pull.d_req_id, None):
        # The worker may come back on other ports, so the next pull asks the bootstrap server again.
        worker._remote_agents.pop(pull.remote_engine_id, None)
    if any(_groups(pull)):
        pull.pull_tasks_count -= 1
        if pull.pull_tasks_count <= 0:
            worker.finished_recving_reqs.add(pull.d_req_id)


def _fail(worker: Any, pulls: Iterable[Any], reason: str) -> None:
    """Settles one prefill worker's share of each pull, or the whole pull if none has been asked."""
    by_id = {pull.d_req_id: pull for pull in pulls}
    if _reports_failures(worker):
        worker._handle_failed_recv(by_id, list(by_id), reason)
    elif by_id:
        logger.warning("kv-patches: the pulls of %r have failed: %s", list(by_id), reason)
        for request_id, pull in by_id.items():
            Unreported.of(worker).add(request_id, _groups(pull))
            _settle_as_failed(worker, pull)


def _await_other_workers(
    wrapped: Any, worker: Any, pull_metas: dict[str, Any], req_ids: Any, reason: str
) -> None:
    """The connector's own report finishes a load at its first failure, and ignores later answers."""
    pulls = [pull for name in req_ids if (pull := pull_metas.get(name)) and not pull.failed]
    wrapped(pull_metas, req_ids, reason)
    for pull in pulls:
        worker.finished_recving_reqs.discard(pull.d_req_id)
        _settle_as_failed(worker, pull)
        pull.failed = pull.pull_tasks_count <= 0


async def _ask_one_worker(wrapped: Any, worker: Any, worker_addr: str, pull_metas: dict[str, Any]) -> None:
    unsettled = dict(pull_metas)
    token = _unsettled.set(unsettled)
    try:
        await wrapped(worker_addr, unsettled)
    finally:
        _fail(worker, unsettled.values(), f"{worker_addr} gave no result")
        _unsettled.reset(token)


def _read_answer(wrapped: Any, worker: Any, response: Any, pull_metas: dict[str, Any]) -> None:
    wrapped(response, pull_metas)
    if response.err_reqs and not _reports_failures(worker):
        failed = [pull_metas[request_id] for request_id in response.err_reqs if request_id in pull_metas]
        _fail(worker, failed, repr(response.err_msg))
    unsettled = _unsettled.get({})
    for request_id in response.ok_reqs or ():
        unsettled.pop(request_id, None)


def _start_pulls(wrapped: Any, worker: Any, remote_engine_id: str, pull_metas: dict[str, Any]) -> None:
    try:
        wrapped(remote_engine_id, pull_metas)
    except Exception as error:
        # Such as TP sizes that do not pair. Nobody reads the result of the task that this runs in.
        for pull in pull_metas.values():
            pull.pull_tasks_count = 0
        _fail(worker, pull_metas.values(), repr(error))


async def _look_up_engine(
    wrapped: Any, worker: Any, remote_engine_id: str, pull_metas: dict[str, Any]
) -> None:
    try:
        await wrapped(remote_engine_id, pull_metas)
    except Exception as error:
        # The address comes from the client, and may not even be text.
        _fail(worker, pull_metas.values(), repr(error))
        address = next(iter(pull_metas.values())).remote_bootstrap_addr
        worker._pending_bootstrap_queries.pop(address, None)
        return
    if remote_engine_id not in worker._remote_agents:
        _fail(worker, pull_metas.values(), f"engine {remote_engine_id!r} was not found")


def _settle_every_pull(module: ModuleType) -> None:
    for name, function in {
        "receive_kv_from_single_worker": _ask_one_worker,
        "process_pulling_result": _read_answer,
        "receive_kv": _start_pulls,
        "handle_new_engine_id": _look_up_engine,
    }.items():
        wrapt.wrap_function_wrapper(own_class(module, WORKER), name, with_arguments(function))


def _failed_blocks(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> set[int]:
    return wrapped(*args, **kwargs) | Unreported.of(connector.connector_worker).take_blocks()


def _report_failed_blocks(module: ModuleType) -> None:
    connector = own_class(module, "MooncakeConnector")
    wrapt.wrap_function_wrapper(connector, "get_block_ids_with_load_errors", _failed_blocks)


def _correct_own_reports(module: ModuleType) -> None:
    worker = own_class(module, WORKER)
    wrapt.wrap_function_wrapper(worker, "_handle_failed_recv", with_arguments(_await_other_workers))


def _watch_connections(module: ModuleType) -> None:
    import zmq

    from kv_patches.connectors.mooncake.watched_socket import SOCKETS_PER_WATCH, WatchedSocket

    def make_socket(wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
        socket = wrapped(*args, **kwargs)
        is_pull = _unsettled.get(None) is not None and isinstance(socket, zmq.Socket)
        return WatchedSocket(socket) if is_pull else socket

    def allow_as_many_pulls(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        context = worker.async_zmq_ctx
        context.set(zmq.MAX_SOCKETS, context.get(zmq.MAX_SOCKETS) * SOCKETS_PER_WATCH)

    wrapt.wrap_function_wrapper(module, "make_zmq_socket", make_socket)
    wrapt.wrap_function_wrapper(own_class(module, WORKER), "__init__", allow_as_many_pulls)


PATCH = Patch(
    name="worker.mooncake-failures",
    symptom="With Mooncake, requests hang on the decode server when the prefill server fails or dies",
    upstream=("https://github.com/vllm-project/vllm/issues/50719",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.35"),
    not_needed={
        "the connector reports failed pulls and lost workers": REPORTS_FAILURES
        & mentions(MODULE, "get_monitor_socket")
    },
    hooks=(
        Hook(
            MODULE,
            _settle_every_pull,
            seams=(
                f"{WORKER}.receive_kv_from_single_worker(worker_addr, pull_metas)",
                f"{WORKER}.process_pulling_result(response, pull_metas)",
                f"{WORKER}.receive_kv(remote_engine_id, pull_metas)",
                f"{WORKER}.handle_new_engine_id(remote_engine_id, pull_metas)",
                f"{WORKER}.finished_recving_reqs",
                f"{WORKER}._remote_agents",
                f"{WORKER}._pending_bootstrap_queries",
                "PullReqMeta.d_req_id",
                "PullReqMeta.local_block_ids",
                "PullReqMeta.pull_tasks_count",
                "MooncakeXferResponse.ok_reqs",
                "MooncakeXferResponse.err_reqs",
            ),
        ),
        Hook(
            MODULE,
            _report_failed_blocks,
            seams=(
                "MooncakeConnector.get_block_ids_with_load_errors()",
                "MooncakeConnector.connector_worker",
            ),
            when=~REPORTS_FAILURES,
        ),
        Hook(
            MODULE,
            _correct_own_reports,
            seams=(f"{WORKER}._handle_failed_recv(pull_metas, req_ids, reason)", "PullReqMeta.failed"),
            when=REPORTS_FAILURES,
        ),
        Hook(MODULE, _watch_connections, seams=("make_zmq_socket", f"{WORKER}.async_zmq_ctx")),
        cache_groups.HOOK,
    ),
    messages=(
        "pulling kv_caches for ... failed",
        "MooncakeXferMetadata transfer failed for",
        "Failed to find remote engine_id",
    ),
)
