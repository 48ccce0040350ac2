"""Ends every load of `NixlPushConnector`. This is the decode side, and `push_legs` the prefill side.

Symptom: if the prefill server never gets the request, or loses it, the decode request waits without end.
Its blocks stay taken even after its client has left.

Cause: a decode rank sends a registration, which names its blocks. Only the prefill server's write ends the
load, and nothing takes the registration back.

Rules:
1. A load fails when its server has not said, for the limit of a load, that it has the request. A prefill leg
   may still be in a router's queue, and a stock server cannot say. So until the leg is known to have arrived,
   any answer is enough, for `push_registration_timeout`.
2. A load fails at once if the server has only another prompt's KV for it, or blocks of another size.
3. A load that has failed, or whose client has left, is withdrawn. Its blocks return when it has been written,
   when the server has said that it never will be, or when the server's process is gone.
"""

import itertools
import json
import socket
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from kv_patches.connectors.nixl import layouts, releases, time_limit
from kv_patches.connectors.nixl.protocols import NixlLoad, NixlScheduler, NixlStep, NixlWorker, Registration
from kv_patches.connectors.nixl.side_channel import (
    ASK_AGAIN_SECONDS,
    HELD,
    NOT_HELD,
    OTHER_PROMPT,
    Address,
    Questions,
)
from kv_patches.engine.added_fields import FINISHED, PROMPT, REGISTRATION
from kv_patches.engine.protocols import SchedulerOutput
from kv_patches.runtime import Inner, logger
from kv_patches.transfer import load_failures
from kv_patches.transfer.handoff.check import SERIAL

_FIRST_QUESTIONS_SECONDS = 3
"""So long a load is asked about from its start, for rule 2."""


def name_registrations(
    inner: Inner[NixlStep], half: NixlScheduler, scheduler_output: SchedulerOutput
) -> NixlStep:
    step = inner(scheduler_output)
    for registration in step.push_registrations.values():
        registration[REGISTRATION] = uuid.uuid4().hex
    if scheduler_output.finished_req_ids:
        vars(step)[FINISHED] = scheduler_output.finished_req_ids
    return step


@dataclass
class _AwaitedWrite:
    load: NixlLoad
    registration: Registration
    number: int
    """Of its questions. A withdrawal has a new one, so that no earlier answer is taken for its own."""
    address: Address | None = None
    """Where the registration has gone. A hand-off can name a known engine with any other address."""
    seconds: float = 0
    silent_seconds: float = 0
    is_withdrawn: bool = False
    has_leg_arrived: bool = False


class AwaitedWrites:
    def __init__(self, worker: NixlWorker) -> None:
        self._worker, self._limit = worker, releases.load_limit(worker)
        self._patience = releases.registration_timeout(worker)
        self._questions, self._numbers = Questions(), itertools.count()
        self._waits: dict[str, _AwaitedWrite] = {}
        self._addresses: dict[str, Address] = {}
        self._probes: dict[Address, Future[bool]] = {}
        self._probing = ThreadPoolExecutor(4, "nixl-probe")
        self._stock: set[Address] = set()
        """The servers whose last answer was a handshake."""
        self._last_look = 0.0

    def note_address(
        self, inner: Inner[object], host: str, port: int, remote_tp_size: int, expected_engine_id: str
    ) -> object:
        agents = inner(host, port, remote_tp_size, expected_engine_id)
        self._addresses[expected_engine_id] = host, port
        return agents

    def send(self, inner: Inner[None], req_id: str, reg_data: Registration) -> None:
        """Runs on the connector's writer thread."""
        if (wait := self._waits.get(req_id)) is None:
            return inner(req_id, reg_data)
        worker, engine_id = self._worker, wait.load.remote.engine_id
        if worker._remote_agents.get(engine_id):
            theirs = worker.transfer_topo.get_engine_info(engine_id).remote_block_size
            if theirs != worker.block_size:
                reason = f"its server has blocks of {theirs} tokens. Give both --block-size {theirs}"
                return layouts.refuse(worker, req_id, wait.load, reason)
        inner(req_id, reg_data)
        wait.address = self._addresses.get(engine_id)
        return None

    def start(self, inner: Inner[None], metadata: NixlStep) -> None:
        if self._waits:
            for request_id in self._waits.keys() & vars(metadata).get(FINISHED, set()):
                self._withdraw(self._waits[request_id])
            if (elapsed := time.monotonic() - self._last_look) >= ASK_AGAIN_SECONDS:
                self._last_look += elapsed
                self._look(min(elapsed, time_limit.LONGEST_STEP_SECONDS))
        elif metadata.push_registrations:
            self._last_look = time.monotonic()
        for request_id, registration in metadata.push_registrations.items():
            load = metadata.reqs_to_recv[request_id]
            self._waits[request_id] = _AwaitedWrite(load, registration, next(self._numbers))
            # A router that has passed the prefill server's answer on has waited for that leg.
            self._waits[request_id].has_leg_arrived = SERIAL in registration.get(PROMPT, ())
        inner(metadata)
        for request_id in metadata.reqs_to_recv.keys() - metadata.push_registrations.keys():
            # The request has left before it had blocks, and the worker would keep its load for ever.
            self._worker._recving_metadata.pop(request_id, None)

    def _look(self, elapsed: float) -> None:
        heard = {address: dict(self._questions.answers(address)) for address in self._questions.addresses()}
        self._stock -= {address for address, answers in heard.items() if answers}
        self._stock |= {address for address, answers in heard.items() if None in answers}
        gone = {address for address, probe in self._probes.items() if probe.done() and probe.result()}
        self._probes = {address: probe for address, probe in self._probes.items() if not probe.done()}
        asked: set[Address] = set()
        for request_id, wait in list(self._waits.items()):
            answers = heard.get(wait.address, {}) if wait.address else {}
            answer, is_stock = answers.get(wait.number), wait.address in self._stock
            if self._worker._recving_metadata.get(request_id) is not wait.load:
                del self._waits[request_id]
                continue
            if wait.is_withdrawn and (answer == NOT_HELD or wait.address in gone):
                self._worker.consumer_notification_counts_by_req.pop(request_id, None)
                releases.fail(self._worker, request_id, self._waits.pop(request_id).load)
                continue
            wait.has_leg_arrived |= answer == HELD
            if answer == HELD or (answers and not wait.has_leg_arrived and wait.seconds < self._patience):
                wait.silent_seconds = 0
            if not wait.is_withdrawn and (answer == OTHER_PROMPT or wait.silent_seconds >= self._limit):
                self._fail(request_id, wait, answer)
            wait.seconds, wait.silent_seconds = wait.seconds + elapsed, wait.silent_seconds + elapsed
            is_due = wait.seconds < _FIRST_QUESTIONS_SECONDS or 2 * wait.silent_seconds >= self._limit
            # A stock server sends a whole handshake for each question, so it gets only one.
            if wait.address and (is_due or wait.is_withdrawn) and not (is_stock and wait.address in asked):
                asked.add(wait.address)
                self._ask(wait, wait.address)
                if wait.is_withdrawn and not answers and wait.address not in self._probes:
                    self._probes[wait.address] = self._probing.submit(_is_gone, wait.address)
        if not asked:
            self._questions.close()

    def _ask(self, wait: _AwaitedWrite, address: Address) -> None:
        registration = wait.registration
        key = releases.pairing_key(registration["request_id"], registration)
        withdrawn = registration[REGISTRATION] if wait.is_withdrawn else None
        self._questions.ask(address, wait.number, json.dumps([key, registration.get(PROMPT), withdrawn]))

    def _withdraw(self, wait: _AwaitedWrite) -> None:
        if not wait.is_withdrawn:
            wait.is_withdrawn, wait.number = True, next(self._numbers)

    def _fail(self, request_id: str, wait: _AwaitedWrite, answer: bytes | None) -> None:
        if answer == OTHER_PROMPT:
            logger.warning("kv-patches: the prefill leg of request %r had another prompt", request_id)
            load_failures.report(self._worker, request_id, wait.load.local_block_ids)
        else:
            time_limit.fail_as_overdue(self._worker, request_id, wait.load, self._limit)
        self._withdraw(wait)


def _is_gone(address: Address) -> bool:
    """Whether the port refuses connections. ZeroMQ cannot tell that from a live but unreachable host."""
    try:
        socket.create_connection(address, ASK_AGAIN_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
