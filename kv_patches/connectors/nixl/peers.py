"""Keeps a decode server serving when a prefill server freezes, dies or restarts.

Symptom: requests wait without end for a frozen prefill server. After a restart under a fixed `engine_id`,
or a broken connection, every request fails with NIXL_ERR_NOT_FOUND. Dead servers delay a healthy one.

Cause: a worker shakes hands once for each engine id, on one thread, and a read has no time limit.

Rules, beside those of `time_limit`:
1. A hand-off with a lease is read only from the agents that it names, over a connection that NIXL still
   has. Otherwise the worker waits for its reads from that engine id, and shakes hands again, once.
2. A hand-off without one does not say which start of the server it is from. So it causes no second
   handshake, and is not read once one has found a new start that stock would not have found.
3. A handshake does not wait for another server's, and one that fails leaves nothing in the way of the next.
4. An engine is let go when another has its address, and never under a load or a heartbeat.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from kv_patches.connectors.nixl import layouts, lease_field, releases
from kv_patches.connectors.nixl.agent_locks import AgentLocks
from kv_patches.connectors.nixl.lease_field import LeasedId
from kv_patches.connectors.nixl.protocols import NixlLoad, NixlStep, NixlWorker, RemoteRank
from kv_patches.connectors.nixl.side_channel import Address
from kv_patches.runtime import VLLM, Inner, Intervention, Patch, Side, state_of

RECONNECTED = Intervention("reconnected_peers", "Second NIXL handshakes with a restarted or cut-off server")
HANDSHAKE_THREADS = 32


@dataclass
class _KnownEngine:
    address: Address
    agents: set[str] = field(default_factory=set)
    """The digests of its NIXL agents."""


class _ParkedLoad(NamedTuple):
    request_id: str
    load: NixlLoad
    since: float


class PrefillPeers:
    def __init__(self, worker: NixlWorker) -> None:
        self._worker, self._limit = worker, releases.load_limit(worker)
        self._engines: dict[str, _KnownEngine] = {}
        self._parked: list[_ParkedLoad] = []
        self._replaced: set[str] = set()
        self._first_agents: dict[str, set[str]] = {}
        """The agents that the first handshake found, for each engine that has had a second."""
        self._locks = state_of(worker, AgentLocks)
        _add_handshake_threads(worker)

    def shake_hands(
        self, inner: Inner[object], host: str, port: int, remote_tp_size: int, expected_engine_id: str
    ) -> object:
        if expected_engine_id in self._engines:
            # The worker itself has evicted the engine, after which stock reads from its new start too.
            self._first_agents.pop(expected_engine_id, None)
        self._engines[expected_engine_id] = engine = _KnownEngine((host, port))
        try:
            agents = inner(host, port, remote_tp_size, expected_engine_id)
        except Exception:
            with self._locks.adding:
                del self._engines[expected_engine_id]
                releases.forget_layout(self._worker, expected_engine_id)
            raise
        with self._locks.adding:
            others = self._engines.copy().items()
            self._replaced |= {name for name, other in others if other.address == engine.address}
            self._replaced.discard(expected_engine_id)
        return agents

    def add_agent(self, inner: Inner[object], nixl_agent_meta: RemoteRank) -> object:
        if engine := self._engines.get(nixl_agent_meta.engine_id):
            engine.agents.add(lease_field.digest(nixl_agent_meta.agent_metadata))
        return inner(nixl_agent_meta)

    def post(self, inner: Inner[None], req_id: str, meta: NixlLoad) -> None:
        worker, engine_id, lease = self._worker, meta.remote.engine_id, lease_field.lease_of(meta)
        if lease is None and self._has_restarted(engine_id):
            self._refuse(req_id, meta)
        elif engine_id not in worker._remote_agents and not releases.reconnects(worker):
            self._connect(req_id, meta)
        elif lease is None or engine_id not in worker._remote_agents or self._reaches(engine_id, lease):
            inner(req_id, meta)
        elif lease.has_reconnected:
            self._refuse(req_id, meta)
        else:
            lease.has_reconnected = True
            self._parked.append(_ParkedLoad(req_id, meta, time.monotonic()))

    def _has_restarted(self, engine_id: str) -> bool:
        if engine_id not in self._first_agents or engine_id not in self._worker._remote_agents:
            return False
        return self._engines[engine_id].agents != self._first_agents[engine_id]

    def _reaches(self, engine_id: str, lease: LeasedId) -> bool:
        engine, agents = self._engines.get(engine_id), self._worker._remote_agents[engine_id].values()
        if engine is not None and not engine.agents <= lease.agents:
            return False
        with self._locks.turn() as is_alone:
            return not is_alone or all(map(self._worker.nixl_wrapper.check_remote_metadata, agents))

    def _refuse(self, request_id: str, load: NixlLoad) -> None:
        layouts.refuse(
            self._worker, request_id, load, f"engine {load.remote.engine_id!r} has restarted or is cut off"
        )

    def _connect(self, request_id: str, load: NixlLoad) -> None:
        with self._worker._handshake_lock:
            self._worker._background_nixl_handshake(request_id, load.remote.engine_id, load)

    def start(self, inner: Inner[None], metadata: NixlStep) -> None:
        inner(metadata)
        if self._parked or self._replaced:
            with self._locks.turn() as is_alone:
                ready = self._let_go() if is_alone else []
            for request_id, load, _ in ready:
                self._connect(request_id, load)

    def _let_go(self) -> list[_ParkedLoad]:
        """Returns the loads whose engine can now be connected to."""
        worker, loads = self._worker, self._worker._recving_metadata
        busy = {loads[name].remote.engine_id for name in worker._recving_transfers if name in loads}
        busy.update(worker._handshake_futures.copy())
        wanted = {each.load.remote.engine_id for each in self._parked} - busy
        for engine_id in wanted | (self._replaced - busy):
            self._replaced.discard(engine_id)
            engine = self._engines.pop(engine_id, None)
            if engine and engine_id in wanted and not releases.reconnects(worker):
                self._first_agents.setdefault(engine_id, engine.agents)
            if engine_id in worker._remote_agents:
                releases.disconnect(worker, engine_id)
        for engine_id in wanted:
            RECONNECTED.record("engine %r", engine_id)

        parked, self._parked, ready = self._parked, [], []
        for each in parked:
            if each.load.remote.engine_id in wanted:
                ready.append(each)
            elif time.monotonic() - each.since > self._limit:
                self._refuse(each.request_id, each.load)
            else:
                self._parked.append(each)
        return ready


def _add_handshake_threads(worker: NixlWorker) -> None:
    """Lets handshakes wait for their servers side by side. `AgentLocks` lets one at a time into NIXL."""
    worker._handshake_initiation_executor = ThreadPoolExecutor(HANDSHAKE_THREADS, "nixl-handshake")


def end_handshakes_first(inner: Inner[None], worker: NixlWorker) -> None:
    """Waits for every handshake. The worker's own wait works only with a single handshake thread."""
    worker._handshake_initiation_executor.shutdown(wait=True)
    _add_handshake_threads(worker)
    inner()


def keep_loading_engines(inner: Inner[None], worker: NixlWorker) -> None:
    """The worker looks for idle engines once for each engine in a heartbeat, and seldom finds one."""
    known = worker._engine_last_active.copy()
    if known and time.perf_counter() - min(known.values()) > worker._engine_ttl - 1:
        _touch(worker, {load.remote.engine_id for load in worker._recving_metadata.copy().values()})
    inner()


def keep_renewed_engines(inner: Inner[None], worker: NixlWorker, metadata: NixlStep) -> None:
    if metadata.heartbeat_by_engine:
        _touch(worker, set(metadata.heartbeat_by_engine))
    inner(metadata)


def _touch(worker: NixlWorker, engine_ids: set[str]) -> None:
    known = worker._engine_last_active
    known.update(dict.fromkeys(filter(known.__contains__, engine_ids), time.perf_counter()))


PATCH = Patch(
    name="worker.nixl-peers",
    symptom="With NIXL, requests hang on a frozen prefill server, or keep failing after it has restarted",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    needs=("worker.nixl-leases",),
    connector="NixlConnector",
    messages=("NIXL_ERR_NOT_FOUND",),
    cause="NIXL has dropped its connection to a prefill server, and the worker does not shake hands again",
    side=Side.BOTH,
)
