"""How a decode rank finds the workers of a prefill server, also after that server has restarted.

1. Each address that a step's requests name is asked, and one that is wrong holds up no other.
2. A restarted server is the one that has the same DP rank at the same bootstrap address. It stands in for
   the engine id that this rank has seen there before, since routers keep that id. A prefill worker sends only
   what it holds under the request's transfer id, so a wrong guess costs time and no token.
3. Workers register one by one. So a list that has other ranks than the last one from that address is
   believed only when it stays: a pull from some of the ranks would leave heads or layers unwritten.
"""

import asyncio
import re
from collections.abc import Iterable

from kv_patches.connectors.mooncake.protocols import PullMetas, VllmMooncakeWorker, Workers
from kv_patches.runtime import Forwarder, Intervention, logger, state_of

SLOW_SERVER_S = 14.0
REGISTERING_S = 3.0
"""A worker that found no bootstrap server tries again after a second or two."""
RESTARTED = Intervention(
    "restarted_prefill_workers", "Mooncake pulls that found their worker at a new address"
)


class _Listing(Forwarder):
    """Stands in for the worker in its own query, which would put the result to use unchecked."""

    def __init__(self, worker: VllmMooncakeWorker, address: str) -> None:
        super().__init__(worker)
        self._remote_agents: dict[str, Workers] = {}
        self._tp_size: dict[str, int] = {}
        self._pending_bootstrap_queries = {address: asyncio.Event()}


def _dp_suffix(engine_id: str) -> str:
    return "".join(re.findall(r"_dp\d+$", engine_id))


def _ranks(workers: Workers) -> set[tuple[int, int]]:
    return {(tp, pp) for tp, stages in workers.items() for pp in stages}


class PrefillServers:
    """What one decode rank has learned from bootstrap servers. Only its receiver loop uses this."""

    def __init__(self, worker: VllmMooncakeWorker) -> None:
        self._worker = worker
        self._queries: dict[str, asyncio.Task[dict[str, Workers]]] = {}
        self._seen: set[tuple[str, str]] = set()
        self._ranks: dict[tuple[str, str], set[tuple[int, int]]] = {}

    async def find(self, engine_id: str, addresses: Iterable[str]) -> Workers | None:
        """Asks these bootstrap servers, and gives the connector what it finds."""
        for query in asyncio.as_completed([self._find_at(each, engine_id) for each in set(addresses)]):
            if workers := await query:
                self._use(engine_id, workers)
                return workers
        return None

    async def _find_at(self, address: str, engine_id: str) -> Workers | None:
        if address not in self._queries:
            self._queries[address] = asyncio.create_task(self._settled_listing(address))
            self._queries[address].add_done_callback(lambda _: self._queries.pop(address))
        listed = await asyncio.shield(self._queries[address])
        if engine_id in listed or (address, engine_id) not in self._seen:
            return listed.get(engine_id)
        alike = [workers for name, workers in listed.items() if _dp_suffix(name) == _dp_suffix(engine_id)]
        return alike[0] if len(alike) == 1 else None

    async def _settled_listing(self, address: str) -> dict[str, Workers]:
        listed = await self._listing(address)
        ranks = {name: _ranks(workers) for name, workers in listed.items()}
        if any(self._ranks.get((address, _dp_suffix(name)), now) != now for name, now in ranks.items()):
            await asyncio.sleep(REGISTERING_S)
            again = await self._listing(address)
            listed = {name: workers for name, workers in again.items() if _ranks(workers) == ranks.get(name)}
        for name, workers in listed.items():
            self._seen.add((address, name))
            self._ranks[address, _dp_suffix(name)] = ranks[name]
            self._use(name, workers)
        return listed

    async def _listing(self, address: str) -> dict[str, Workers]:
        """Asks a bootstrap server, and again after a timeout: one that is registering memory is slow."""
        now = asyncio.get_running_loop().time
        deadline = now() + SLOW_SERVER_S
        while True:
            start = now()
            listed = await self._query(address)
            if listed or now() < start + 1 or now() >= deadline:
                return listed

    async def _query(self, address: str) -> dict[str, Workers]:
        listing = _Listing(self._worker, address)
        try:
            await type(self._worker)._connect_to_prefiller_bootstrap(listing, address)
        except Exception as error:
            # The address comes from the client, and may not even be text.
            logger.warning("kv-patches: cannot ask the bootstrap server %r: %r", address, error)
        return listing._remote_agents

    def _use(self, engine_id: str, workers: Workers) -> None:
        self._worker._remote_agents[engine_id] = workers
        self._worker._tp_size[engine_id] = len(workers)


class PrefillAddress:
    """The address of one prefill worker that is being asked, which changes if its server restarts."""

    def __init__(self, worker: VllmMooncakeWorker, pulls: PullMetas, address: str) -> None:
        self._worker, self._pulls, self.now = worker, pulls, address
        self._engine_id = next((pull.remote_engine_id for pull in pulls.values()), "")
        self._workers = worker._remote_agents.get(self._engine_id, {})

    async def has_moved(self) -> bool:
        """Whether the worker has a new address. False if the ranks differ too, which needs a new plan."""
        addresses = (pull.remote_bootstrap_addr for pull in self._pulls.values())
        found = await state_of(self._worker, PrefillServers).find(self._engine_id, addresses)
        if not found or _ranks(found) != _ranks(self._workers):
            return False
        for tp, pp in _ranks(found):
            if self._workers[tp][pp] == self.now != found[tp][pp]:
                RESTARTED.record("%s is now at %s", self.now, found[tp][pp])
                self._workers, self.now = found, found[tp][pp]
                return True
        return False

    def forget(self) -> None:
        """The worker may come back on other ports, so the next pull asks the bootstrap server again."""
        agents = self._worker._remote_agents
        for engine_id, workers in list(agents.items()):
            if any(self.now in stages.values() for stages in workers.values()):
                del agents[engine_id]
