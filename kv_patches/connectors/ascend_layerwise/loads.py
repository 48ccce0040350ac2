"""The decode side of `worker.ascend-layerwise-failures`.

1. A failed signal fails the load at once. It also counts as that rank's done signal, so the load finishes
   when the last prefill rank has stopped writing. A stock rank may send it while its transport still tries,
   so then the load finishes only when that transport has given up.
2. Under the policy `fail`, a load fails when nobody has had its request for a time, as `heartbeats` says.
   It is not finished, since nothing can stop a late write. Its blocks stay taken until the signals come.
3. Under `recompute` it waits for them: the request would leave blocks of its prefix hit to that write.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from kv_patches.connectors import abandoned_loads, ascend_timeouts, load_failures
from kv_patches.connectors.ascend_layerwise import heartbeats, signals
from kv_patches.connectors.ascend_layerwise.heartbeats import timeout
from kv_patches.connectors.ascend_layerwise.signals import WORKER
from kv_patches.runtime import Forwarder, Hook, logger, members, own_class, state_of, wrap

_LISTENER = "KVCacheRecvingLayerThread"
_MAY_WRITE = object()


class _PushedLoad(Protocol):
    local_block_ids: list[list[int]]


class _PushedLoads(Protocol):
    requests: dict[str, _PushedLoad]


class _SignalListener(Protocol):
    task_tracker: dict[str, object]
    """The requests for which some of the signals have come."""


class _PushedToWorker(Protocol):
    vllm_config: Any
    kv_recv_layer_thread: _SignalListener


class _Load(NamedTuple):
    request_id: str
    groups: list[list[int]]
    started_at: float


def _notices(listener: object) -> deque[tuple[object, str]]:
    """The kind of each message that the worker has yet to act on, and the id that it names."""
    return deque()


class _SignalSocket(Forwarder):
    """Stands for a decode rank's socket, and shows the stock loop each failed signal as a done signal."""

    def __init__(self, listener: _SignalListener, socket: Any) -> None:
        super().__init__(socket)
        self._listener, self._socket = listener, socket
        self._notices = state_of(listener, _notices)
        self._failed: set[str] = set()

    def recv_multipart(self) -> list[bytes]:
        import msgspec

        self._failed = {each for each in self._failed if each in self._listener.task_tracker}
        while True:
            frames: list[bytes] = self._socket.recv_multipart()
            match msgspec.msgpack.decode(frames[-1]):
                case [signals.HANDSHAKE, str(kind), list(names)]:
                    self._notices.extend((kind, str(name)) for name in names)
                case [signals.DONE | signals.FAILED as kind, str(name), *rest]:
                    self._on_signal(kind, name, str(rest[-1:] and rest[-1]))
                    return [*frames[:-1], msgspec.msgpack.encode((signals.DONE, name, *rest))]
                case _:
                    return frames

    def _on_signal(self, kind: bytes, name: str, sender: str) -> None:
        if kind == signals.FAILED:
            logger.warning("kv-patches: a prefill rank has failed to send request %r", name)
            self._failed.add(name)
            if not sender.endswith(signals.HAS_STOPPED):
                self._notices.append((_MAY_WRITE, name))
        # Again with each later signal, since the first may come before the worker has heard of the load.
        if name in self._failed:
            self._notices.append((signals.FAILED, name))


class _AwaitedLoads:
    """One decode rank's, by the id that the signals use."""

    def __init__(self, worker: _PushedToWorker) -> None:
        self._worker = worker
        self._ends_request = worker.vllm_config.kv_transfer_config.kv_load_failure_policy == "fail"
        self._loads: dict[str, _Load] = {}
        self._deadlines: dict[str, float] = {}
        """The earliest first. A load has none while only the proxy vouches for it."""
        self._written_until: dict[str, float] = {}
        self._withheld: set[str] = set()

    def start(self, metadata: _PushedLoads) -> None:
        for request_id, load in metadata.requests.items():
            # The scheduler waits for no load of no blocks.
            if load.local_block_ids:
                self._loads[name := signals.shared_id(request_id)] = _Load(
                    request_id, load.local_block_ids, time.monotonic()
                )
                self._renew(name)
        for request_id, is_open in heartbeats.proxy_calls(metadata):
            if is_open:
                self._deadlines.pop(signals.shared_id(request_id), None)
            else:
                self._renew(signals.shared_id(request_id))

    def poll(self, loaded: set[str]) -> set[str]:
        """Returns the loads that are finished."""
        notices = state_of(self._worker.kv_recv_layer_thread, _notices)
        while notices:
            kind, name = notices.popleft()
            if kind == signals.HEARTBEAT:
                self._renew(name)
            elif kind is _MAY_WRITE:
                self._expect_late_write(name)
            elif kind == signals.FAILED:
                self._fail(name)
        for request_id in loaded:
            self._forget(signals.shared_id(request_id))
        while self._deadlines and self._deadlines[name := next(iter(self._deadlines))] < time.monotonic():
            logger.warning("kv-patches: no prefill server has had request %r for %.0f s", name, timeout())
            self._fail(name)
        return self._without_late_writes(loaded) if self._written_until else loaded

    def _expect_late_write(self, name: str) -> None:
        load, now = self._loads.get(name), time.monotonic()
        # An error that comes sooner is the transport's own.
        if load is None or now >= load.started_at + ascend_timeouts.SHORTEST_S:
            self._written_until[name] = now + ascend_timeouts.longest_transfer_s()

    def _without_late_writes(self, loaded: set[str]) -> set[str]:
        now, loaded = time.monotonic(), loaded | self._withheld
        self._written_until = {name: until for name, until in self._written_until.items() if until > now}
        self._withheld = {each for each in loaded if signals.shared_id(each) in self._written_until}
        return loaded - self._withheld

    def _renew(self, name: str) -> None:
        if self._ends_request and name in self._loads:
            self._deadlines.pop(name, None)
            self._deadlines[name] = time.monotonic() + timeout()

    def _forget(self, name: str) -> _Load | None:
        self._deadlines.pop(name, None)
        return self._loads.pop(name, None)

    def _fail(self, name: str) -> None:
        if load := self._forget(name):
            # Any block ends the request. The first ones may be other requests' too.
            groups = [group[-1:] for group in load.groups] if self._ends_request else load.groups
            load_failures.report(self._worker, load.request_id, groups)


def _start(inner: Callable[[_PushedLoads], None], worker: _PushedToWorker, metadata: _PushedLoads) -> None:
    inner(metadata)
    if worker.vllm_config.kv_transfer_config.is_kv_consumer:
        state_of(worker, _AwaitedLoads).start(metadata)


def _finished(
    inner: Callable[[], tuple[set[str], set[str]]], worker: _PushedToWorker
) -> tuple[set[str], set[str]]:
    sent, loaded = inner()
    if worker.vllm_config.kv_transfer_config.is_kv_consumer:
        loaded = state_of(worker, _AwaitedLoads).poll(loaded)
    return sent, loaded


def _apply(module: ModuleType) -> None:
    def listen(make_socket: Callable[[], object]) -> object:
        thread: Any = threading.current_thread()
        is_listener = isinstance(thread, own_class(module, _LISTENER))
        return _SignalSocket(thread, make_socket()) if is_listener else make_socket()

    wrap(module, "make_zmq_socket", listen)
    wrap(own_class(module, WORKER), "start_load_kv", _start)
    wrap(own_class(module, WORKER), "get_finished", _finished)


_SEAMS = (
    *signals.SEAMS,
    *members(WORKER, "start_load_kv(metadata)", "get_finished()", "vllm_config", "kv_recv_layer_thread"),
    f"{_LISTENER}.task_tracker",
    "make_zmq_socket",
    "MooncakeLayerwiseConnectorMetadata.requests",
    "ReqMeta.local_block_ids",
    "vllm.config.kv_transfer:KVTransferConfig.kv_load_failure_policy",
)
HOOKS = (
    Hook(signals.MODULE, _apply, _SEAMS),
    *load_failures.hooks(signals.MODULE, "MooncakeLayerwiseConnector"),
    abandoned_loads.early_failures(signals.MODULE),
)
