"""Ends a load whose prefill server has fallen silent, for `worker.nixl-peers`.

1. A load fails when its server has given no sign, for the limit, that it holds the hand-off. A server with a
   lease is asked once half the limit has passed. A stock one cannot be asked. Its sign is that another read
   from it lands, since the heartbeats that renew its leases take the same connection.
2. Only time in which the worker steps counts, so a pause ends no load.
3. NIXL cannot stop a read, so the blocks stay taken until it lands or its connection breaks. The request does
   not wait for that.
4. An error while a load's reads are posted fails that load, and not the engine.
"""

import itertools
import time
from dataclasses import dataclass

from kv_patches.connectors.nixl import lease_field, releases
from kv_patches.connectors.nixl.protocols import NixlLoad, NixlStep, NixlWorker
from kv_patches.connectors.nixl.reads import Reads
from kv_patches.connectors.nixl.side_channel import ASK_AGAIN_SECONDS, HELD, Questions, address_of
from kv_patches.runtime import Inner, Intervention, logger, state_of
from kv_patches.transfer import load_failures

TIMED_OUT = Intervention("timed_out_loads", "NIXL loads whose prefill server was silent for kv_load_timeout")
LONGEST_STEP_SECONDS = 2 * ASK_AGAIN_SECONDS


@dataclass
class _Wait:
    request_id: str
    load: NixlLoad
    silent_seconds: float = 0


class LoadDeadlines:
    def __init__(self, worker: NixlWorker) -> None:
        self._worker, self._limit = worker, releases.load_limit(worker)
        self._questions, self._numbers = Questions(), itertools.count()
        self._waits: dict[int, _Wait] = {}
        self._last_look = 0.0

    def start(self, inner: Inner[None], metadata: NixlStep) -> None:
        if self._waits or metadata.reqs_to_recv:
            if (elapsed := time.monotonic() - self._last_look) >= ASK_AGAIN_SECONDS:
                self._last_look += elapsed
                self._hear()
                self._look(min(elapsed, LONGEST_STEP_SECONDS))
            for request_id, load in metadata.reqs_to_recv.items():
                if any(load.local_block_ids):
                    self._waits[next(self._numbers)] = _Wait(request_id, load)
        inner(metadata)

    def _hear(self) -> None:
        for address in self._questions.addresses():
            for number, answer in self._questions.answers(address):
                if answer == HELD and number in self._waits:
                    self._waits[number].silent_seconds = 0
        delivering = state_of(self._worker, Reads).delivering
        if delivering and releases.renews_leases(self._worker):
            for wait in self._waits.values():
                if wait.load.remote.engine_id in delivering and lease_field.lease_of(wait.load) is None:
                    wait.silent_seconds = 0
        delivering.clear()

    def _look(self, elapsed: float) -> None:
        """A load fails one look after its limit, so the worker has polled it since."""
        is_asking = False
        for number, wait in list(self._waits.items()):
            if self._worker._recving_metadata.get(wait.request_id) is not wait.load:
                del self._waits[number]
            elif wait.silent_seconds >= self._limit:
                fail_as_overdue(self._worker, wait.request_id, self._waits.pop(number).load, self._limit)
            else:
                wait.silent_seconds += elapsed
                if 2 * wait.silent_seconds >= self._limit:
                    is_asking = True
                    self._ask(number, wait.load)
        if not is_asking:
            self._questions.close()

    def _ask(self, number: int, load: NixlLoad) -> None:
        lease = lease_field.lease_of(load)
        if lease is not None and self._worker._remote_agents.get(load.remote.engine_id):
            self._questions.ask(address_of(load), number, lease.lease_id)

    def post(self, inner: Inner[None], req_id: str, meta: NixlLoad) -> None:
        try:
            inner(req_id, meta)
        except Exception:
            logger.exception("kv-patches: the load of request %r has failed, since it cannot be read", req_id)
            releases.fail(self._worker, req_id, meta)


def fail_as_overdue(worker: NixlWorker, request_id: str, load: NixlLoad, limit: float) -> None:
    TIMED_OUT.record("request %r", request_id)
    logger.warning(
        "kv-patches: the load of request %r has failed: %r gave no sign of its KV for %g s (%s)",
        *(request_id, load.remote.host, limit, releases.LIMIT),
    )
    load_failures.report(worker, request_id, load.local_block_ids)
