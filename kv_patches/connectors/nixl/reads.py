"""The decode side of `worker.nixl-leases`. It stands between a worker and NIXL, and says when a read ends.

1. A read with a lease is in progress until it has landed and the prefill server has then said that the lease
   is held. The read's notification, which frees the prefill server's blocks, is sent after that answer.
   If the request has ended, nothing uses the KV, and the read ends when it lands, as on stock.
2. The question must be asked while the lease lasts, and a paused engine polls nothing. So a timer polls the
   reads whenever the worker does not.
3. Each attention layer polls one recent read, so that an answer can be in by the end of the step.
4. A read that NIXL has failed fails its load at once. It stays in progress, which keeps its blocks, until its
   `Fence` has ended. So does a write of the push connector.
"""

import contextlib
import itertools
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from threading import Timer
from typing import Any

from kv_patches.connectors.nixl import lease_field, releases
from kv_patches.connectors.nixl.agent_locks import AgentLocks
from kv_patches.connectors.nixl.fence import Descriptors, Fence
from kv_patches.connectors.nixl.protocols import (
    DONE,
    IN_PROGRESS,
    AgentName,
    Handles,
    NixlAgent,
    NixlLoad,
    NixlWorker,
)
from kv_patches.connectors.nixl.side_channel import (
    ASK_AGAIN_SECONDS,
    HELD,
    IDLE_SECONDS,
    Address,
    Questions,
    address_of,
)
from kv_patches.runtime import Inner, Intervention, logger, state_of, wrap
from kv_patches.transfer import load_failures

LAPSED = Intervention("lapsed_leases", "NIXL reads that were discarded because their KV was no longer held")
FENCED = Intervention(
    "fenced_reads", "Failed NIXL reads whose blocks stayed taken because they could still land"
)
TIMER_SECONDS = 0.25
RECENT_SECONDS = 1
"""For a read that takes longer, one more step matters little."""
# The worker logs any state that is not NIXL's own as a failure.
NOT_HELD, UNANSWERED = "KV_NO_LONGER_HELD", "LEASE_NOT_CONFIRMED"


@dataclass
class _TrackedRead:
    number: int
    request_id: str
    load: NixlLoad
    source: AgentName
    descriptors: Descriptors
    lease: lease_field.LeasedId | None
    notification: bytes
    is_in_flight: bool = True
    outcome: str | Exception = IN_PROGRESS
    """What the worker is told, once no fence is left."""
    fence: Fence | None = None
    is_reported: bool = False
    questions: int = 0
    next_question: float = 0


class Reads:
    """The pull connector makes its calls with `AgentLocks.calling` held."""

    def __init__(self, worker: NixlWorker) -> None:
        self._worker, self._limit = worker, releases.load_limit(worker)
        self._locks = state_of(worker, AgentLocks)
        self._questions, self._numbers = Questions(), itertools.count()
        self._posting: tuple[str, NixlLoad] | None = None
        self._sources: dict[object, AgentName] = {}
        """By NIXL's handle for a list of descriptors."""
        self._reads: dict[object, _TrackedRead] = {}
        self._in_flight: set[object] = set()
        """The handles of the posted reads with a lease that have not landed."""
        self._recent: OrderedDict[object, float] = OrderedDict()
        """Until when the layers poll each of those, in the order of their turns."""
        self._unanswered: dict[int | None, _TrackedRead] = {}
        self._heard: set[Address] = set()
        """The servers whose answers this poll has taken, which it does once for all their reads."""
        self._has_timer = self._was_polled = False
        self.connector: object = None
        self._on_layers: contextlib.ExitStack | None = None
        """The wrapper on the connector's layers, which is on only while there are recent reads."""
        self.delivering: set[str] = set()
        """The engines from which a read without a lease has landed since `time_limit` emptied this set."""
        self.state_in_nixl: Inner[str]

    def post(self, inner: Inner[None], req_id: str, meta: NixlLoad) -> None:
        self._posting = req_id, meta
        try:
            inner(req_id, meta)
        finally:
            self._posting = None

    def name_the_hand_off(self, inner: Inner[None], remote_agent_name: AgentName, notif_msg: bytes) -> None:
        """With MLA the worker reads one prefill rank, and releases the others by an id that they lack."""
        if self._posting is not None:
            notif_msg = b"%s:%s" % (
                self._posting[1].remote.request_id.encode(),
                notif_msg.rpartition(b":")[2],
            )
        inner(remote_agent_name, notif_msg=notif_msg)

    def note_source(self, inner: Inner[object], agent_name: AgentName) -> object:
        descriptors = inner(agent_name)
        self._sources[descriptors] = agent_name
        return descriptors

    def forget_source(self, inner: Inner[None], handle: object) -> None:
        self._sources.pop(handle, None)
        inner(handle)

    def make(
        self,
        inner: Inner[object],
        operation: str,
        local_xfer_side: object,
        local_indices: Sequence[int],
        remote_xfer_side: object,
        remote_indices: Sequence[int],
        notif_msg: bytes = b"",
    ) -> object:
        descriptors = Descriptors(operation, local_xfer_side, local_indices, remote_xfer_side, remote_indices)
        # The push connector posts on a thread of its own. A write with no notification is a fence's.
        if self._posting is None or (operation != "READ" and not notif_msg):
            return inner(*descriptors, notif_msg=notif_msg)
        request_id, load = self._posting
        lease, source = lease_field.lease_of(load), self._sources.get(remote_xfer_side, "")
        if lease is not None and not self._has_timer:
            self._start_timer()
        handle = inner(*descriptors, notif_msg=notif_msg if lease is None else b"")
        self._reads[handle] = _TrackedRead(
            next(self._numbers), request_id, load, source, descriptors, lease, notif_msg
        )
        return handle

    def transfer(self, inner: Inner[str], handle: object) -> str:
        if (read := self._reads.get(handle)) is None:
            return inner(handle)
        if read.lease is not None:
            self._in_flight.add(handle)
            self._recent[handle] = time.monotonic() + RECENT_SECONDS
            if self._on_layers is None and self.connector is not None:
                self._on_layers = contextlib.ExitStack()
                self._on_layers.enter_context(wrap(self.connector, "save_kv_layer", self._between_layers))
        try:
            return inner(handle)
        except Exception as error:
            self._end_flight(handle, read, error)
            return IN_PROGRESS

    def pop_done(self, inner: Inner[object], transfers: Handles) -> object:
        """Keeps loads that are still in flight from the worker, whose every poll passes through a wrapper."""
        if not self._reads:
            return inner(transfers)
        self._was_polled = True
        self._heard.clear()
        in_flight = {name: each for name, each in transfers.items() if each and all(map(self._flies, each))}
        for name in in_flight:
            del transfers[name]
        try:
            return inner(transfers)
        finally:
            transfers.update(in_flight)

    def _flies(self, handle: object) -> bool:
        """Asks NIXL whether a read is still in flight, and records its end."""
        if (read := self._reads.get(handle)) is None or not read.is_in_flight:
            return False
        try:
            if (state := self.state_in_nixl(handle)) == IN_PROGRESS:
                return True
        except Exception as error:
            self._end_flight(handle, read, error)
        else:
            self._end_flight(handle, read, state)
        return False

    def check(self, inner: Inner[str], handle: object) -> str:
        if (read := self._reads.get(handle)) is None:
            return inner(handle)
        if self._flies(handle) or (read.fence is not None and self._may_still_land(read, read.fence)):
            return IN_PROGRESS
        if read.lease is not None and read.number in self._unanswered:
            self._confirm(read, read.lease)
        if isinstance(read.outcome, Exception):
            raise read.outcome
        return read.outcome

    def _end_flight(self, handle: object, read: _TrackedRead, state: str | Exception) -> None:
        read.is_in_flight = False
        self._in_flight.discard(handle)
        self._recent.pop(handle, None)
        if state != DONE:
            read.outcome, read.fence = state, Fence(self._worker.nixl_wrapper, read.source, read.descriptors)
        elif read.lease is None:
            read.outcome = DONE
            self.delivering.add(read.load.remote.engine_id)
        else:
            self._unanswered[read.number] = read

    def _may_still_land(self, read: _TrackedRead, fence: Fence) -> bool:
        with self._locks.turn() as is_alone:
            if is_alone and fence.has_ended(self._sources):
                read.fence = None
                return False
        if not read.is_reported and read.descriptors.operation == "READ":
            read.is_reported = True
            FENCED.record("a read of request %r", read.request_id)
            logger.warning(
                "kv-patches: the load of request %r has failed with %r. Its blocks wait for the read's end.",
                *(read.request_id, read.outcome),
            )
            load_failures.report(self._worker, read.request_id, read.load.local_block_ids)
        return True

    def _confirm(self, read: _TrackedRead, lease: lease_field.LeasedId) -> None:
        """Asks whether the lease is held, once a second. The limit counts questions, and not the clock."""
        address, now = address_of(read.load), time.monotonic()
        if lease.is_unwanted:
            self._settle(self._unanswered.pop(read.number), is_sound=True)
        elif read.questions and address not in self._heard:
            self._heard.add(address)
            for number, answer in self._questions.answers(address):
                if (answered := self._unanswered.pop(number, None)) and answered.lease is not None:
                    self._settle(answered, answer == HELD or answered.lease.is_unwanted)
        if read.outcome != IN_PROGRESS or now < read.next_question:
            return
        if read.questions * ASK_AGAIN_SECONDS > self._limit:
            del self._unanswered[read.number]
            read.outcome = UNANSWERED
        else:
            read.questions, read.next_question = read.questions + 1, now + ASK_AGAIN_SECONDS
            self._questions.ask(address, read.number, lease.lease_id)

    def _settle(self, read: _TrackedRead, is_sound: bool) -> None:
        read.outcome, address = DONE if is_sound else NOT_HELD, address_of(read.load)
        if not is_sound:
            LAPSED.record("a read from %r", address)
        elif read.notification:
            try:
                self._worker.nixl_wrapper.send_notif(read.source, notif_msg=read.notification)
            except Exception as error:
                logger.warning("kv-patches: %r will keep a read's blocks for the lease: %r", address, error)

    def forget_read(self, inner: Inner[None], handle: object) -> None:
        inner(handle)
        if read := self._reads.pop(handle, None):
            self._in_flight.discard(handle)
            self._recent.pop(handle, None)
            self._unanswered.pop(read.number, None)

    def _poll(self, handle: object) -> None:
        """Polls a read for the worker. Its outcome, even an error, is kept until the worker polls."""
        self._heard.clear()
        with contextlib.suppress(Exception):
            self._worker.nixl_wrapper.check_xfer_state(handle)

    def _between_layers(self, inner: Inner[None], *args: object, **kwargs: object) -> None:
        """Polls reads in turn until one is still in flight. Any other leaves the queue."""
        inner(*args, **kwargs)
        with self._locks.turn() as is_alone:
            while is_alone and self._recent:
                handle, until = self._recent.popitem(last=False)
                if time.monotonic() < until:
                    self._poll(handle)
                    if handle in self._in_flight:
                        self._recent[handle] = until
                        break
        if not self._recent and self._on_layers is not None:
            self._on_layers.close()
            self._on_layers = None

    def _start_timer(self) -> None:
        timer = Timer(TIMER_SECONDS, self._on_timer)
        timer.daemon = True
        timer.start()
        self._has_timer = True

    def _on_timer(self) -> None:
        try:
            if not self._was_polled and (self._in_flight or self._unanswered):
                self._poll_for_the_worker()
        finally:
            with self._locks.calling:
                self._has_timer = self._was_polled = False
                if self._questions.close(IDLE_SECONDS) or self._in_flight or self._unanswered:
                    self._start_timer()

    def _poll_for_the_worker(self) -> None:
        from vllm.platforms import current_platform

        if not self._worker.use_host_buffer:
            # UCX may copy to the device in a poll. A handshake's thread does the same.
            current_platform.set_device(self._worker.device_id)
        for handle, read in self._reads.copy().items():
            with self._locks.turn() as is_alone:
                if is_alone and (handle in self._in_flight or read.number in self._unanswered):
                    self._poll(handle)

    def shut_down(self, inner: Inner[None]) -> None:
        self._in_flight.clear()
        self._unanswered.clear()
        self._questions.close()
        inner()


def through(agent: NixlAgent, worker: NixlWorker) -> Reads:
    """The state for the rows on a worker's agent. It is made before they wrap the agent."""
    reads = state_of(worker, Reads)
    reads.state_in_nixl = agent.check_xfer_state
    return reads


def poll_between_layers(connector: Any) -> None:
    if connector.connector_worker is not None:
        state_of(connector.connector_worker, Reads).connector = connector


def prefer_answers_to_clocks(inner: Inner[set[str]], worker: NixlWorker, done_recving: set[str]) -> set[str]:
    """Exempts reads with a lease from the worker's check by the clock, which a pause would fail."""
    loads = worker._recving_metadata
    return inner(
        {name for name in done_recving if name not in loads or lease_field.lease_of(loads[name]) is None}
    )
