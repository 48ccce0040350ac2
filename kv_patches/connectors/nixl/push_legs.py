"""The prefill side of `NixlPushConnector`. `push_loads` has the fault, and the decode side.

1. The side channel says whether this server has a request for a registration. If it has none, it accepts
   the registration's withdrawal. The workers hear of that before they get any later request's blocks.
2. A registration for another prompt is not written, and leaves the blocks to the right one.
3. Blocks are written only while their lease lasts, and a lease does not end under a write.
4. Once a request has met its registration, no heartbeat renews its lease. So it ends if the write fails.
"""

import json
import threading
from collections import OrderedDict, deque
from collections.abc import Container
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from kv_patches.connectors.nixl import releases, side_channel
from kv_patches.connectors.nixl.protocols import (
    Handles,
    NixlScheduler,
    NixlStep,
    NixlWorker,
    RankKey,
    Registration,
    Tables,
)
from kv_patches.connectors.nixl.side_channel import HELD, NOT_HELD, OTHER_PROMPT
from kv_patches.engine.added_fields import PROMPT, REGISTRATION, WITHDRAWN_REGISTRATIONS
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import Inner, logger, state_of
from kv_patches.transfer.handoff import fingerprint
from kv_patches.transfer.handoff.check import HAND_OFF
from kv_patches.transfer.handoff.fingerprint import Fingerprint

REMEMBERED = 1 << 16
"""How many withdrawals a server keeps, for registrations that are still on their way."""
_LONGEST_NAME = 64


class PushedLeg:
    """The state of a prefill leg."""

    def __init__(self, request: object) -> None:
        self.offer: Fingerprint = {}
        """The fingerprint of its KV, once it has been handed off."""
        self.with_its_key: WeakSet[Any] | None = None
        """Keeps the index of `PushedLegs` for as long as the request lives."""


def _mismatch(offer: Fingerprint | None, need: object) -> str | None:
    if offer and isinstance(need, dict) and fingerprint.TYPE.accepts(need):
        return fingerprint.mismatch(offer, need)
    return None


class PushedLegs:
    """In the scheduler's process. `_answer` runs on the listener's thread."""

    def __init__(self, half: NixlScheduler, scheduler: Scheduler) -> None:
        self._scheduler, self._lock = scheduler, threading.Lock()
        self._legs: WeakValueDictionary[str, WeakSet[Any]] = WeakValueDictionary()
        self._withdrawn: list[str] = []

    def listen(self, inner: Inner[None], encoded_data: Container[RankKey]) -> None:
        side_channel.LISTENER.set((encoded_data, self._answer))
        inner(encoded_data)

    def note(self, inner: Inner[None], request: Any) -> None:
        inner(request)
        if isinstance(params := request.kv_transfer_params, dict) and params.get(HAND_OFF):
            with self._lock:
                legs = self._legs.setdefault(releases.pairing_key(request.request_id, params), WeakSet())
                legs.add(request)
            state_of(request, PushedLeg).with_its_key = legs

    def tell_workers(self, inner: Inner[NixlStep], scheduler_output: object) -> NixlStep:
        step, requests = inner(scheduler_output), self._scheduler.requests
        if step.push_finished_blocks:
            names = step.push_finished_blocks.keys() & requests.keys()
            vars(step)[PROMPT] = {name: state_of(requests[name], PushedLeg).offer for name in names}
            with self._lock:
                vars(step)[WITHDRAWN_REGISTRATIONS], self._withdrawn = self._withdrawn, []
        return step

    def _answer(self, question: bytes) -> bytes:
        try:
            key, need, withdrawn = json.loads(question)
        except (RecursionError, TypeError, ValueError):
            return NOT_HELD
        with self._lock:
            known, requests = self._legs.get(str(key), ()), self._scheduler.requests
            legs = [each for each in known if requests.get(each.request_id) is each]
            if withdrawn and not legs:
                if len(self._withdrawn) >= REMEMBERED:
                    return HELD
                self._withdrawn.append(str(withdrawn)[:_LONGEST_NAME])
        if not legs:
            return NOT_HELD
        return (
            OTHER_PROMPT if all(_mismatch(state_of(each, PushedLeg).offer, need) for each in legs) else HELD
        )


class Writes:
    """In a worker. The connector's writer thread pairs and posts, and the stepping thread ends leases."""

    def __init__(self, worker: NixlWorker) -> None:
        self._worker, self._lock = worker, threading.Lock()
        self._offers: dict[str, Fingerprint] = {}
        self._paired: set[str] = set()
        self._posting: str | None = None
        self._news: deque[str] = deque()
        """Withdrawals that the writer has yet to see."""
        self._withdrawn: OrderedDict[str, None] = OrderedDict()

    def start(self, inner: Inner[None], metadata: NixlStep) -> None:
        if metadata.push_finished_blocks:
            self._offers.update(vars(metadata).get(PROMPT, ()))
            self._news.extend(vars(metadata).get(WITHDRAWN_REGISTRATIONS, ()))
        inner(metadata)

    def drop_withdrawn(self, inner: Inner[object]) -> object:
        """Runs before the writer looks for a finished request's registration."""
        if self._news:
            while self._news:
                self._withdrawn[self._news.popleft()] = None
            pending = self._worker._pending_d_registrations
            for key in [key for key in pending if self._is_withdrawn(pending[key])]:
                del pending[key]
            while len(self._withdrawn) > REMEMBERED:
                self._withdrawn.popitem(last=False)
        return inner()

    def write(
        self, inner: Inner[None], request_id: str, local_block_ids: Tables, registration_data: Registration
    ) -> None:
        worker = self._worker
        reason = _mismatch(self._offers.get(request_id), registration_data.get(PROMPT))
        with self._lock:
            if request_id not in worker._reqs_to_process:
                return
            if reason or self._is_withdrawn(registration_data):
                logger.warning("kv-patches: request %r is not written: %s", request_id, reason or "too late")
                releases.offer_again(worker, request_id, local_block_ids, registration_data)
                return
            self._paired.add(request_id)
            self._posting = request_id
        try:
            inner(request_id, local_block_ids, registration_data)
        finally:
            with self._lock:
                self._posting = None

    def finish(self, inner: Inner[Any]) -> object:
        """Hides the leases of the requests that are being written from the worker, which would end them."""
        worker = self._worker
        if not (self._offers or worker._reqs_to_send):
            return inner()
        with self._lock:
            written = {self._posting, *worker._sending_transfers.copy()}
            ends = {name: worker._reqs_to_send.pop(name) for name in written if name in worker._reqs_to_send}
            results = inner()
            worker._reqs_to_send.update({name: ends[name] for name in ends.keys() & worker._reqs_to_process})
        for request_id in releases.finished_sending(results):
            self._offers.pop(request_id, None)
            self._paired.discard(request_id)
        return results

    def pop_done(self, inner: Inner[object], transfers: Handles) -> object:
        """Before 0.26 the worker would take a request's first write for its last, while it posts more."""
        if (name := self._posting) is None or name not in transfers:
            return inner(transfers)
        posted = transfers.pop(name)
        try:
            return inner(transfers)
        finally:
            transfers[name] = posted

    def renew(self, inner: Inner[None], payload: str) -> None:
        inner(",".join(name for name in payload.split(",") if name not in self._paired))

    def _is_withdrawn(self, registration: Registration) -> bool:
        return str(registration.get(REGISTRATION)) in self._withdrawn
