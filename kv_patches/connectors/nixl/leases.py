"""Uses KV only if the prefill server still held it when the read had landed.

Symptom: a decode request that comes after the lease, or that a router sends a second time, is answered
from another request's KV, which then stays in the prefix cache.

Cause: a read is one-sided. It succeeds whether or not the blocks still belong to the hand-off.

Rules, which compare no clocks:
1. The prefill server gives each hand-off a random lease id. It is held until the scheduler frees the
   request's blocks, and never again.
2. When a read has landed, the decode worker asks whether the lease is held. If so, it was held throughout
   the read. If not, or with no answer within the limit of a load, the read has failed.
3. Only then does the worker tell the prefill server to free the blocks.
4. A hand-off without a lease is read as stock reads it.
"""

import contextlib
import itertools
import secrets
import time
from collections.abc import Callable, Container, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Protocol
from weakref import WeakValueDictionary

from kv_patches.connectors import abandoned_loads, load_failures
from kv_patches.connectors.nixl import expiry, lease_field, releases, time_limit
from kv_patches.connectors.nixl.protocols import AgentName, NixlLoad, NixlWorker, RankKey
from kv_patches.connectors.nixl.side_channel import Address, ListenerSocket, Questions
from kv_patches.runtime import (
    VLLM,
    Hook,
    Intervention,
    Patch,
    Side,
    logger,
    members,
    own_class,
    state_of,
    wrap,
)
from kv_patches.scheduler.protocols import Request, Scheduler
from kv_patches.scheduler.releases import CHILDREN_SEAMS

if TYPE_CHECKING:
    import zmq

LAPSED = Intervention("lapsed_leases", "NIXL reads that were discarded because their KV was no longer held")
ASK_AGAIN_SECONDS = 1
LOOK_AGAIN_SECONDS = 0.002
# NIXL's states of a transfer, and two more. The worker logs any other than the first two as a failure.
IN_PROGRESS, DONE = "PROC", "DONE"
NOT_HELD, UNANSWERED = "KV_NO_LONGER_HELD", "LEASE_NOT_CONFIRMED"

Finish = tuple[bool, dict[str, object] | None]


class Handshake(Protocol):
    agent_metadata_bytes: bytes


class _ReadingConnector(Protocol):
    connector_worker: NixlWorker | None


_LISTENER: ContextVar[tuple[Container[RankKey], Callable[[bytes], bool]]] = ContextVar("listener")
"""Set in a listener's thread: the ranks that it has, and whether a lease is held."""


class GrantedLeases:
    """The prefill side, in the scheduler's process."""

    def __init__(self, scheduler: Scheduler, half: object) -> None:
        self._scheduler = scheduler
        self._requests: WeakValueDictionary[bytes, Request] = WeakValueDictionary()
        self._agents: dict[RankKey, str] = {}
        wrap(half, "set_xfer_handshake_metadata", self._note_agents)
        wrap(half, "_nixl_handshake_listener", self._listen)
        wrap(half, "request_finished", self._grant)

    def _note_agents(
        self, inner: Callable[[Mapping[RankKey, Handshake]], None], metadata: Mapping[RankKey, Handshake]
    ) -> None:
        import msgspec

        inner(metadata)
        for rank, handshake in metadata.items():
            agent = msgspec.msgpack.decode(handshake.agent_metadata_bytes)["agent_metadata"]
            self._agents[rank] = lease_field.digest(agent)

    def _listen(self, inner: Callable[[Container[RankKey]], None], encoded_data: Container[RankKey]) -> None:
        _LISTENER.set((encoded_data, self._is_held))
        inner(encoded_data)

    def _grant(self, inner: Callable[[Request], Finish], request: Request) -> Finish:
        holds_blocks, hand_off = inner(request)
        if holds_blocks and hand_off and self._agents:
            lease_id = secrets.token_hex(12)
            self._requests[lease_id.encode()] = request
            hand_off[lease_field.FIELD] = lease_field.write(lease_id, self._agents.values())
        return holds_blocks, hand_off

    def _is_held(self, lease_id: bytes) -> bool:
        """The scheduler forgets a request as it frees its blocks, before it can give them to another."""
        request = self._requests.get(lease_id)
        return request is not None and self._scheduler.requests.get(request.request_id) is request


@dataclass
class _LeasedRead:
    number: int
    lease_id: str
    address: Address
    rank: RankKey
    source: AgentName
    notification: bytes
    state: str = IN_PROGRESS
    landed_at: float | None = None
    next_question: float = 0
    failure: str | Exception | None = None
    """What NIXL said of it during a forward pass, until the worker asks."""


class ConfirmedReads:
    """The decode side. It stands between a worker and NIXL, where a read is in progress until confirmed."""

    def __init__(self, worker: NixlWorker) -> None:
        self._worker, self._limit = worker, time_limit.seconds(worker)
        self._questions, self._numbers = Questions(), itertools.count()
        self._next_look = 0.0
        self._posting: NixlLoad | None = None
        self._sources: dict[object, AgentName] = {}
        """By NIXL's handle for a list of descriptors."""
        self._reads: dict[object, _LeasedRead] = {}
        self._unanswered: dict[int, _LeasedRead] = {}
        wrap(worker, "_read_blocks_for_req", self._post)
        wrap(worker, "shutdown", self._shut_down)
        wrap(worker.nixl_wrapper, "prep_xfer_dlist", self._note_source)
        wrap(worker.nixl_wrapper, "release_dlist_handle", self._forget_source)
        wrap(worker.nixl_wrapper, "make_prepped_xfer", self._keep_notification)
        wrap(worker.nixl_wrapper, "check_xfer_state", self._check)
        wrap(worker.nixl_wrapper, "release_xfer_handle", self._forget_read)

    def _post(self, inner: Callable[[str, NixlLoad], None], req_id: str, meta: NixlLoad) -> None:
        self._posting = meta
        try:
            inner(req_id, meta)
        finally:
            self._posting = None

    def _note_source(self, inner: Callable[[AgentName], object], agent_name: AgentName) -> object:
        descriptors = inner(agent_name)
        self._sources[descriptors] = agent_name
        return descriptors

    def _forget_source(self, inner: Callable[[object], None], handle: object) -> None:
        self._sources.pop(handle, None)
        inner(handle)

    def _keep_notification(
        self,
        inner: Callable[..., object],
        operation: str,
        local_xfer_side: object,
        local_indices: object,
        remote_xfer_side: object,
        remote_indices: object,
        notif_msg: bytes = b"",
    ) -> object:
        read = (operation, local_xfer_side, local_indices, remote_xfer_side, remote_indices)
        load = self._posting
        if load is None or (lease := lease_field.lease_of(load)) is None:
            return inner(*read, notif_msg=notif_msg)
        source, remote = self._sources[remote_xfer_side], load.remote
        rank = next(iter(self._worker._remote_agents[remote.engine_id]))
        handle = inner(*read, notif_msg=b"")
        self._reads[handle] = _LeasedRead(
            next(self._numbers), lease.lease_id, (remote.host, remote.port), rank, source, notif_msg
        )
        return handle

    def between_layers(self, inner: Callable[..., None], *args: object, **kwargs: object) -> None:
        """The worker polls after the forward pass. A question that is asked during it saves a step."""
        inner(*args, **kwargs)
        if not self._reads or time.monotonic() < self._next_look:
            return
        for handle, read in self._reads.items():
            if read.landed_at is None and read.failure is None:
                try:
                    state = self._worker.nixl_wrapper.check_xfer_state(handle)
                    read.failure = None if state == IN_PROGRESS else state
                except Exception as error:
                    read.failure = error
        self._next_look = time.monotonic() + LOOK_AGAIN_SECONDS

    def _check(self, inner: Callable[[object], str], handle: object) -> str:
        read = self._reads.get(handle)
        if read is None:
            return inner(handle)
        failure, read.failure = read.failure, None
        if isinstance(failure, Exception):
            raise failure
        if failure:
            return failure
        now = time.monotonic()
        if read.landed_at is None:
            if (state := inner(handle)) != DONE:
                return state
            read.landed_at, self._unanswered[read.number] = now, read
        else:
            for number, is_held in self._questions.answers(read.address):
                if answered := self._unanswered.pop(number, None):
                    self._settle(answered, is_held)
        if read.state == IN_PROGRESS and now - read.landed_at > self._limit:
            read.state = UNANSWERED
        elif read.state == IN_PROGRESS and now >= read.next_question:
            read.next_question = now + ASK_AGAIN_SECONDS
            self._questions.ask(read.address, read.rank, read.number, read.lease_id)
        return read.state

    def _settle(self, read: _LeasedRead, is_held: bool) -> None:
        read.state = DONE if is_held else NOT_HELD
        if not is_held:
            LAPSED.record("a read from %r", read.address)
        elif read.notification:
            try:
                self._worker.nixl_wrapper.send_notif(read.source, notif_msg=read.notification)
            except Exception as error:
                logger.warning(
                    "kv-patches: %r will keep a read's blocks for the lease: %r", read.address, error
                )

    def _forget_read(self, inner: Callable[[object], None], handle: object) -> None:
        inner(handle)
        if read := self._reads.pop(handle, None):
            self._unanswered.pop(read.number, None)

    def _shut_down(self, inner: Callable[[], None]) -> None:
        inner()
        self._questions.close()


def _reads_of(worker: NixlWorker) -> ConfirmedReads:
    return state_of(worker, ConfirmedReads)


def _look_between_layers(connector: _ReadingConnector) -> None:
    if connector.connector_worker is not None:
        wrap(connector, "save_kv_layer", _reads_of(connector.connector_worker).between_layers)


@contextlib.contextmanager
def _open_socket(
    inner: Callable[[], contextlib.AbstractContextManager["zmq.Socket[bytes]"]],
) -> Iterator[object]:
    with inner() as socket:
        answers = _LISTENER.get(None)
        yield ListenerSocket(socket, *answers) if answers else socket


def _in_listener(module: ModuleType) -> None:
    wrap(module, "zmq_ctx", _open_socket)


def _prefill_hooks(home: releases.Home) -> tuple[Hook, ...]:
    def on_init(inner: Callable[[], None], scheduler: Scheduler) -> None:
        inner()
        for connector in abandoned_loads.instances_in(scheduler.connector, *releases.connector_of(home)):
            GrantedLeases(scheduler, vars(connector)["connector_scheduler"])

    def in_scheduler(module: ModuleType) -> None:
        wrap(own_class(module, "Scheduler"), "__init__", on_init)

    seams = (
        *members("Scheduler", "__init__(...)", "connector", "requests"),
        f"{home.connector}.connector_scheduler",
        *members(
            home.scheduler,
            "set_xfer_handshake_metadata(metadata)",
            "_nixl_handshake_listener(encoded_data, ...)",
            "request_finished(request, ...)",
        ),
        f"{home.step.partition(':')[0]}:NixlHandshakePayload.agent_metadata_bytes",
        f"{home.step.partition(':')[0]}:NixlAgentMetadata.agent_metadata",
        *CHILDREN_SEAMS,
    )
    return (
        Hook("vllm.v1.core.sched.scheduler", in_scheduler, seams, home.when),
        Hook(home.listener, _in_listener, ("zmq_ctx",), home.when),
    )


PATCH = Patch(
    name="worker.nixl-leases",
    symptom="With NIXL, a late or repeated decode request is answered from another request's KV",
    upstream=("https://github.com/aws-samples/aws-do-eks/issues/84",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(
        *(hook for home in releases.HOMES for hook in _prefill_hooks(home)),
        *releases.on_each(
            "worker",
            _reads_of,
            "_read_blocks_for_req(req_id, meta)",
            "shutdown()",
            "nixl_wrapper",
            "_remote_agents",
            *time_limit.SETTINGS,
        ),
        *releases.on_each("connector", _look_between_layers, "connector_worker", "save_kv_layer(...)"),
        *lease_field.HOOKS,
        *expiry.HOOKS,
    ),
    needs=(*load_failures.NEEDS, "worker.nixl-failures"),
    connector="NixlConnector",
    messages=("Potentially invalid KV blocks for unrecognized request",),
    cause="A decode server named a hand-off after its lease had ended, or after another had read it",
    side=Side.BOTH,
)
