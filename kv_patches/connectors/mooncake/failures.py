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
"""

import copy
import resource
from collections.abc import Awaitable, Collection
from contextvars import ContextVar

from kv_patches.connectors.mooncake import releases
from kv_patches.connectors.mooncake.peers import PrefillServers
from kv_patches.connectors.mooncake.protocols import PullMetas, VllmMooncakeWorker, XferResponse
from kv_patches.connectors.mooncake.unsettled import Unsettled
from kv_patches.runtime import VLLM, Cure, Inner, Patch, Side, logger, state_of
from kv_patches.transfer import load_failures

STOCK_PULLS = 1023
"""ZeroMQ's default limit on sockets."""
SOCKETS_PER_PULL = 4
"""Its own, both ends of its monitor, and the connector's monitor."""
_asked: ContextVar[Unsettled] = ContextVar("asked")
"""Set in the task that talks to one prefill worker."""


class FailingPulls:
    def __init__(self, worker: VllmMooncakeWorker) -> None:
        import zmq

        self._worker, context = worker, worker.async_zmq_ctx
        # As from 0.36, there may be as many sockets as the limit on open files has room for.
        room = min(context.get(zmq.SOCKET_LIMIT), resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        context.set(zmq.MAX_SOCKETS, max(room, STOCK_PULLS * SOCKETS_PER_PULL))

    async def find_engine(self, inner: object, remote_engine_id: str, pull_metas: PullMetas) -> None:
        """Replaces the connector's method, which asks only at the first request's address."""
        addresses = list(dict.fromkeys(pull.remote_bootstrap_addr for pull in pull_metas.values()))
        if await state_of(self._worker, PrefillServers).find(remote_engine_id, addresses):
            self._worker.receive_kv(remote_engine_id, pull_metas)
            return
        logger.error(
            "Failed to find remote engine_id %r from bootstrap servers %r", remote_engine_id, addresses
        )
        self._fail_unasked(pull_metas, "their prefill server was not found")

    def start_pulls(self, inner: Inner[None], remote_engine_id: str, pull_metas: PullMetas) -> None:
        try:
            inner(remote_engine_id, pull_metas)
        except Exception as error:
            # Such as TP sizes that do not pair. Nobody reads the result of the task that this runs in.
            self._fail_unasked(pull_metas, repr(error))

    def _fail_unasked(self, pulls: PullMetas, reason: str) -> None:
        for pull in pulls.values():
            pull.pull_tasks_count = 0
        Unsettled(self._worker, pulls).settle_as_failed(pulls, reason)

    async def ask_worker(
        self, inner: Inner[Awaitable[None]], worker_addr: str, pull_metas: PullMetas
    ) -> None:
        _asked.set(unsettled := Unsettled(self._worker, pull_metas, worker_addr))
        try:
            await inner(worker_addr, dict(pull_metas))
        finally:
            unsettled.settle_as_failed(unsettled.pulls, f"{worker_addr} gave no result")
        await unsettled.outlast_failed_writes()

    def read_answer(self, inner: Inner[None], response: XferResponse, pull_metas: PullMetas) -> None:
        unsettled = _asked.get(None) or Unsettled(self._worker, pull_metas)
        unsettled.settle_as_failed(response.err_reqs or (), repr(response.err_msg))
        # A 0.18 worker names a request among those that it has sent, even after it has refused it.
        response.ok_reqs = [name for name in response.ok_reqs or () if name in unsettled.pulls]
        # The connector may yet fail one of them, as 0.36 does if a layerwise answer leaves out a layer.
        inner(response, pull_metas)
        for name in response.ok_reqs:
            unsettled.pulls.pop(name, None)

    def take_over(
        self, inner: Inner[None], pull_metas: PullMetas, req_ids: Collection[str], reason: str
    ) -> None:
        """Lets the connector log and count a failure, but hides the blocks so that it reports nothing."""
        unsettled = _asked.get(None) or Unsettled(self._worker, pull_metas)
        # They leave `pull_metas`, or the connector could settle them a second time.
        emptied = {name: copy.copy(pull_metas.pop(name)) for name in pull_metas.keys() & req_ids}
        for pull in emptied.values():
            pull.local_block_ids = []
        inner(emptied, req_ids, reason)
        unsettled.settle_as_failed(req_ids, reason)


def await_rest_of_answer(inner: Inner[None], worker: object, response: XferResponse) -> None:
    """A 0.18 worker refuses a request with a final answer, and only then writes and names the others."""
    if response.err_msg == "P num blocks less than D":
        response.status = releases.module().MooncakeXferResponseStatus.CONTINUE
    inner(response)


def watch_connection(inner: Inner[object], ctx: object, path: str) -> object:
    """Gives a pull a `PullSocket`. The connector's other sockets are left as they are."""
    from kv_patches.connectors.mooncake.pull_socket import PullSocket

    if (unsettled := _asked.get(None)) is None:
        return inner(ctx, path)
    unsettled.name_engine()
    # From 0.35 a pull may need a second socket, and by then the worker may have been found elsewhere.
    return PullSocket(ctx, unsettled, connect=lambda context: inner(context, unsettled.address.now))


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
