"""Reports Mooncake's failed pulls, and keeps their blocks from a late write.

Symptom: when the prefill server fails or dies, requests on the decode server hang for ever and keep
their blocks. From 0.30 they fail, but after a backlog or a stalled write unrelated requests get wrong tokens.

Cause: the connector only logs a pull that fails, and takes a dead worker for a slow one. From 0.30
it frees the blocks when it stops waiting, or when a write has timed out, and the write lands later.

Rules:
1. A load fails as soon as one prefill worker fails it, cannot be found, or is out of contact.
2. Each worker that is asked settles the load once: by an answer that leaves no write behind, or when it can
   no longer write (`late_writes`). The load is finished when the last has settled, and only that frees its
   blocks.
3. A request that fails takes no other with it.
4. The pull of a request that has ended is withdrawn, which a patched prefill worker answers at once.
5. A pull that has not been sent follows its worker to a new address (`peers`).

From 0.36 the worker of `MooncakePullConnector` inherits some of these methods. It reports its own failures,
and its connector would not pass ours on, so it is left as it is.
"""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Protocol, cast

from kv_patches.connectors.mooncake import departures, late_writes
from kv_patches.connectors.mooncake.late_writes import FAILED_WRITE, LateWrites, ReceivingWorker
from kv_patches.connectors.mooncake.peers import AskingWorker, PrefillAddress, PrefillServers
from kv_patches.runtime import (
    VLLM,
    Cure,
    Hook,
    Patch,
    Side,
    defines,
    logger,
    members,
    mentions,
    own_class,
    state_of,
    wrap,
)
from kv_patches.transfer import abandoned_loads, load_failures

MODULE = "vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector"
WORKER = "MooncakeConnectorWorker"
_READING_WORKER = (
    MODULE.replace("mooncake_connector", "mooncake_pull_connector"),
    "MooncakePullConnectorWorker",
)
LIFE_CHECK_S = 5
"""How often a worker whose write has failed is checked for having died."""


class PullMeta(Protocol):
    local_block_ids: list[list[int]] | list[int]
    remote_engine_id: str
    remote_bootstrap_addr: str
    pull_tasks_count: int


PullMetas = dict[str, PullMeta]


class PullResponse(Protocol):
    status: int
    ok_reqs: list[str] | None
    err_reqs: list[str] | None
    err_msg: str | None


class DecodeWorker(AskingWorker, ReceivingWorker, Protocol):
    async_zmq_ctx: Any
    finished_recving_reqs: set[str]

    def receive_kv(self, remote_engine_id: str, pull_metas: PullMetas) -> None: ...


def block_groups(pull: PullMeta) -> list[list[int]]:
    """The pull's blocks for each cache group. 0.18 has one flat list."""
    blocks = pull.local_block_ids
    return cast(list[list[int]], [blocks] if blocks and isinstance(blocks[0], int) else blocks)


def reads_by_itself(worker: object) -> bool:
    """Whether it is a worker of `MooncakePullConnector`, with which no prefill worker writes."""
    return bool(abandoned_loads.instances_in(worker, *_READING_WORKER))


class Unsettled:
    """The pulls that one prefill worker has yet to settle, or that no worker has been asked for."""

    def __init__(self, worker: DecodeWorker, pulls: PullMetas, address: str = "") -> None:
        self.pulls = dict(pulls)
        """The pulls that have no answer yet."""
        self._failed_writes: PullMetas = {}
        self.is_cut_off = asyncio.Event()
        self._worker, self._late_writes = worker, state_of(worker, LateWrites)
        engine_id = next((pull.remote_engine_id for pull in pulls.values()), "")
        self.address = PrefillAddress(worker, engine_id, address)
        self._failed: set[str] = set()

    def name_engine(self) -> None:
        """Notes the transfer engine that this pull names. The connector has just put its port in the pull."""
        self._late_writes.ports[self] = self._worker.rpc_port

    def fail(self, reason: str) -> None:
        self._report(self.pulls, reason)
        self.address.forget()
        self._late_writes.doubt_has_begun()

    def is_in_doubt(self) -> bool:
        return bool(self._failed_writes or self._failed & self._loading())

    def can_succeed(self) -> bool:
        return bool(self._loading() - self._failed)

    def _loading(self) -> set[str]:
        return {name for name, pull in self.pulls.items() if any(block_groups(pull))}

    async def worker_has_gone(self) -> bool:
        return await self._late_writes.has_gone(self.address.now)

    async def new_address(self) -> str | None:
        has_moved = await self.address.has_moved(pull.remote_bootstrap_addr for pull in self.pulls.values())
        return self.address.now if has_moved else None

    async def departures(self) -> AsyncIterator[list[str]]:
        loading = self._loading()
        while loading := loading & self.pulls.keys():
            ended = await departures.first_to_end(self._worker, loading)
            loading.difference_update(ended)
            if unanswered := [name for name in ended if name in self.pulls]:
                yield unanswered

    def settle_as_failed(self, request_ids: Collection[str], reason: str) -> None:
        """Fails these loads and settles them. After a failed write, `outlast_failed_writes` settles them."""
        written = self._loading().intersection(request_ids) if FAILED_WRITE.search(reason) else set()
        pulls = {name: self.pulls.pop(name) for name in list(request_ids) if name in self.pulls}
        self._report(pulls, reason)
        if written and self in self._late_writes.ports:
            self._failed_writes.update({name: pulls.pop(name) for name in written})
            self._late_writes.doubt_has_begun()
        self._settle(pulls)

    async def outlast_failed_writes(self) -> None:
        while self._failed_writes and not (self.is_cut_off.is_set() or await self.worker_has_gone()):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.is_cut_off.wait(), LIFE_CHECK_S)
        self._settle(self._failed_writes)
        self._late_writes.ports.pop(self, None)

    def _settle(self, pulls: PullMetas) -> None:
        for request_id, pull in pulls.items():
            pull.pull_tasks_count -= 1
            if pull.pull_tasks_count <= 0 and any(block_groups(pull)):
                self._worker.finished_recving_reqs.add(request_id)

    def _report(self, pulls: PullMetas, reason: str) -> None:
        if request_ids := [request_id for request_id in pulls if request_id not in self._failed]:
            logger.warning("kv-patches: the pulls of %r have failed: %s", request_ids, reason)
        for request_id in request_ids:
            self._failed.add(request_id)
            load_failures.report(self._worker, request_id, block_groups(pulls[request_id]))


_asked: ContextVar[Unsettled] = ContextVar("asked")
"""Set in the task that talks to one prefill worker."""


def _fail_unasked(worker: DecodeWorker, pulls: PullMetas, reason: str) -> None:
    for pull in pulls.values():
        pull.pull_tasks_count = 0
    Unsettled(worker, pulls).settle_as_failed(pulls, reason)


async def _ask_one_worker(
    inner: Callable[[str, PullMetas], Awaitable[None]],
    worker: DecodeWorker,
    worker_addr: str,
    pull_metas: PullMetas,
) -> None:
    unsettled = Unsettled(worker, pull_metas, worker_addr)
    token = _asked.set(unsettled)
    try:
        await inner(worker_addr, dict(pull_metas))
    finally:
        unsettled.settle_as_failed(unsettled.pulls, f"{worker_addr} gave no result")
        _asked.reset(token)
    await unsettled.outlast_failed_writes()


def _read_answer(
    inner: Callable[[PullResponse, PullMetas], None],
    worker: DecodeWorker,
    response: PullResponse,
    pull_metas: PullMetas,
) -> None:
    unsettled = _asked.get(None) or Unsettled(worker, pull_metas)
    unsettled.settle_as_failed(response.err_reqs or (), repr(response.err_msg))
    # A 0.18 worker names a request among those that it has sent, even after it has refused it.
    response.ok_reqs = [name for name in response.ok_reqs or () if name in unsettled.pulls]
    # The connector may yet fail one of them, as 0.36 does if a layerwise answer leaves out a layer.
    inner(response, pull_metas)
    for name in response.ok_reqs:
        unsettled.pulls.pop(name, None)


def _start_pulls(
    inner: Callable[[str, PullMetas], None],
    worker: DecodeWorker,
    remote_engine_id: str,
    pull_metas: PullMetas,
) -> None:
    try:
        inner(remote_engine_id, pull_metas)
    except Exception as error:
        if reads_by_itself(worker):
            raise
        # Such as TP sizes that do not pair. Nobody reads the result of the task that this runs in.
        _fail_unasked(worker, pull_metas, repr(error))


async def _find_engine(
    inner: Callable[[str, PullMetas], Awaitable[None]],
    worker: DecodeWorker,
    remote_engine_id: str,
    pull_metas: PullMetas,
) -> None:
    """Replaces the connector's method, which asks only at the first request's address."""
    if reads_by_itself(worker):
        await inner(remote_engine_id, pull_metas)
        return
    addresses = list(dict.fromkeys(pull.remote_bootstrap_addr for pull in pull_metas.values()))
    if await state_of(worker, PrefillServers).find(remote_engine_id, addresses):
        worker.receive_kv(remote_engine_id, pull_metas)
        return
    logger.error("Failed to find remote engine_id %r from bootstrap servers %r", remote_engine_id, addresses)
    _fail_unasked(worker, pull_metas, "their prefill server was not found")


def _settle_every_pull(module: ModuleType) -> None:
    worker = own_class(module, WORKER)
    wrap(worker, "receive_kv_from_single_worker", _ask_one_worker)
    wrap(worker, "process_pulling_result", _read_answer)
    wrap(worker, "receive_kv", _start_pulls)
    wrap(worker, "handle_new_engine_id", _find_engine)


def _take_over_failure(
    inner: Callable[[PullMetas, Collection[str], str], None],
    worker: DecodeWorker,
    pull_metas: PullMetas,
    req_ids: Collection[str],
    reason: str,
) -> None:
    """Lets the connector log and count a failure, but hides the blocks so that it reports nothing."""
    if reads_by_itself(worker):
        inner(pull_metas, req_ids, reason)
        return
    unsettled = _asked.get(None) or Unsettled(worker, pull_metas)
    # They leave `pull_metas`, or the connector could settle them a second time.
    emptied = {name: copy.copy(pull_metas.pop(name)) for name in pull_metas.keys() & req_ids}
    for pull in emptied.values():
        pull.local_block_ids = []
    inner(emptied, req_ids, reason)
    unsettled.settle_as_failed(req_ids, reason)


def _take_over_failures(module: ModuleType) -> None:
    wrap(own_class(module, WORKER), "_handle_failed_recv", _take_over_failure)


def _await_rest_of_answer(module: ModuleType) -> None:
    """A 0.18 worker refuses a request with a final answer, and only then writes and names the others."""

    def read(inner: Callable[[PullResponse], None], worker: DecodeWorker, response: PullResponse) -> None:
        if response.err_msg == "P num blocks less than D":
            response.status = module.MooncakeXferResponseStatus.CONTINUE
        inner(response)

    wrap(own_class(module, WORKER), "process_pulling_result", read)


def _watch_connections(module: ModuleType) -> None:
    import zmq.asyncio

    from kv_patches.connectors.mooncake.pull_socket import SOCKETS_PER_PULL, PullSocket

    def make_socket(inner: Callable[[object, str], object], ctx: object, path: str) -> object:
        unsettled = _asked.get(None)
        if unsettled is None or not isinstance(ctx, zmq.asyncio.Context):
            return inner(ctx, path)
        # From 0.35 a pull may need a second socket, and by then the worker may have been found elsewhere.
        address = unsettled.address.now
        unsettled.name_engine()
        return PullSocket(ctx, address, unsettled, connect=lambda context: inner(context, address))

    def allow_as_many_pulls(inner: Callable[[], None], worker: DecodeWorker) -> None:
        inner()
        context = worker.async_zmq_ctx
        context.set(zmq.MAX_SOCKETS, context.get(zmq.MAX_SOCKETS) * SOCKETS_PER_PULL)

    wrap(module, "make_zmq_socket", make_socket)
    wrap(own_class(module, WORKER), "__init__", allow_as_many_pulls)


PATCH = Patch(
    name="worker.mooncake-failures",
    symptom="With Mooncake, a failed or late prefill server hangs requests, or gives others wrong tokens",
    upstream=(
        "https://github.com/vllm-project/vllm/issues/50719",
        Cure("https://github.com/vllm-project/vllm/pull/56855"),
    ),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(
        Hook(
            MODULE,
            _settle_every_pull,
            seams=(
                *members(
                    WORKER,
                    "receive_kv_from_single_worker(worker_addr, pull_metas)",
                    "process_pulling_result(response, pull_metas)",
                    "receive_kv(remote_engine_id, pull_metas)",
                    "handle_new_engine_id(remote_engine_id, pull_metas)",
                    "_connect_to_prefiller_bootstrap(remote_bootstrap_addr)",
                    "finished_recving_reqs",
                    "_remote_agents",
                    "_tp_size",
                    "_pending_bootstrap_queries",
                ),
                *members(
                    "PullReqMeta",
                    "local_block_ids",
                    "remote_engine_id",
                    "remote_bootstrap_addr",
                    "pull_tasks_count",
                ),
                *members("MooncakeXferResponse", "ok_reqs", "err_reqs", "err_msg"),
            ),
        ),
        Hook(
            MODULE,
            _take_over_failures,
            seams=(f"{WORKER}._handle_failed_recv(pull_metas, req_ids, reason)",),
            when=defines(f"{MODULE}:{WORKER}._handle_failed_recv") | defines(f"{MODULE}:PullReqMeta.failed"),
        ),
        Hook(
            MODULE,
            _await_rest_of_answer,
            seams=("MooncakeXferResponse.status", "MooncakeXferResponseStatus.CONTINUE"),
            when=~mentions(f"{MODULE}:{WORKER}.send_kv_to_decode", "ok_ready_reqs")
            & ~defines(f"{MODULE}:MooncakeXferMetadata.block_lens"),
        ),
        Hook(
            MODULE,
            _watch_connections,
            seams=(
                "make_zmq_socket",
                "vllm.utils.network_utils:make_zmq_socket(ctx, path, ...)",
                f"{WORKER}.async_zmq_ctx",
            ),
        ),
        departures.HOOK,
        *late_writes.HOOKS,
        *load_failures.hooks(MODULE, "MooncakeConnector"),
        *abandoned_loads.hooks(MODULE, "MooncakeConnector"),
    ),
    # An idle engine must step until the last answer has come.
    needs=(*load_failures.NEEDS, "worker.block-ownership"),
    connector="MooncakeConnector",
    messages=(
        "pulling kv_caches for ... failed",
        "MooncakeXferMetadata transfer failed for",
        "Failed to find remote engine_id",
        "Failed to connect to bootstrap server",
        "Sending to ... failed (ret=",
    ),
    cause="A pull from the prefill server failed, and the connector only logs that, so the request waits",
    side=Side.DECODE,
)
