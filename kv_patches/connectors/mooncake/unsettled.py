"""What one prefill worker still owes a decode rank, and when that rank may report a load as finished."""

import asyncio
from collections.abc import Collection

from kv_patches.connectors.mooncake.departures import Departures
from kv_patches.connectors.mooncake.late_writes import FAILED_WRITE, LateWrites
from kv_patches.connectors.mooncake.peers import PrefillAddress
from kv_patches.connectors.mooncake.protocols import PullMetas, VllmMooncakeWorker
from kv_patches.connectors.mooncake.releases import block_groups
from kv_patches.runtime import logger, state_of
from kv_patches.transfer import load_failures

LIFE_CHECK_S = 5
"""How often a worker whose write has failed is checked for having died."""


class Unsettled:
    """The loads that one prefill worker has yet to settle, or that no worker has been asked for."""

    def __init__(self, worker: VllmMooncakeWorker, pulls: PullMetas, address: str = "") -> None:
        self.pulls = dict(pulls)
        """The loads that have no answer yet."""
        self.is_cut_off: asyncio.Future[None] = worker.receiver_loop.create_future()
        self.address, self.departures = PrefillAddress(worker, pulls, address), state_of(worker, Departures)
        self.worker, self._late_writes = worker, state_of(worker, LateWrites)
        self._failed: set[str] = set()
        self._failed_writes: PullMetas = {}

    def name_engine(self) -> None:
        """Notes the transfer engine that this pull names. The connector has just put its port in the pull."""
        self._late_writes.ports[self] = self.worker.rpc_port

    def fail(self, reason: str) -> None:
        """Contact is lost, so the requests fail. Their blocks stay taken."""
        self._report(self.pulls, reason)
        self.address.forget()
        self._late_writes.doubt_has_begun()

    def is_in_doubt(self) -> bool:
        """Whether a request that has failed has blocks which may still be written."""
        return bool(self._failed_writes or self._failed & self._loading())

    def have_succeeded(self) -> bool:
        return not (self.pulls or self._failed)

    def can_succeed(self) -> bool:
        return bool(self._loading() - self._failed)

    def departed(self) -> set[str]:
        return {name for name in self._loading() if self.departures.has_ended(name, self.pulls[name])}

    def _loading(self) -> set[str]:
        return {name for name, pull in self.pulls.items() if any(block_groups(pull))}

    async def worker_has_gone(self) -> bool:
        return await self._late_writes.has_gone(self.address.now)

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
        while self._failed_writes and not (self.is_cut_off.done() or await self.worker_has_gone()):
            await asyncio.wait([self.is_cut_off], timeout=LIFE_CHECK_S)
        self._settle(self._failed_writes)
        self._late_writes.ports.pop(self, None)

    def _settle(self, pulls: PullMetas) -> None:
        for request_id, pull in pulls.items():
            pull.pull_tasks_count -= 1
            if pull.pull_tasks_count <= 0 and any(block_groups(pull)):
                self.worker.finished_recving_reqs.add(request_id)

    def _report(self, pulls: PullMetas, reason: str) -> None:
        if request_ids := [request_id for request_id in pulls if request_id not in self._failed]:
            logger.warning("kv-patches: the pulls of %r have failed: %s", request_ids, reason)
        for request_id in request_ids:
            self._failed.add(request_id)
            load_failures.report(self.worker, request_id, block_groups(pulls[request_id]))
