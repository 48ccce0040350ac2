"""The decode side of `worker.ascend-layerwise-failures`.

1. A failed signal fails the load at once. It also counts as that rank's done signal, so the load finishes
   when the last prefill rank has stopped writing. A stock rank may send it while its transport still tries,
   so then the load finishes only when that transport has given up.
2. Under the policy `fail`, a load fails when nobody has had its request for a time, as `heartbeats` says.
   It is not finished, since nothing can stop a late write. Its blocks stay taken until the signals come.
3. Under `recompute` it waits for them: the request would leave blocks of its prefix hit to that write.
4. A load finishes at the signals under its own name, as `attempts` says. Those under the shared id do not say
   which attempt they are for, so they finish the loads under that id only when there is one for each.
5. A load for `n` samples has a writer for each, as `layerwise_samples` says, and waits for them all.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors.ascend_layerwise import attempts, heartbeats, signals
from kv_patches.connectors.ascend_layerwise import samples as layerwise_samples
from kv_patches.connectors.ascend_layerwise.heartbeats import timeout
from kv_patches.connectors.ascend_layerwise.signals import WORKER
from kv_patches.runtime import Forwarder, Hook, logger, members, own_class, state_of, wrap
from kv_patches.transfer import abandoned_loads, ascend_timeouts, load_failures

_LISTENER = "KVCacheRecvingLayerThread"
_MAY_WRITE = object()


class _PushedLoad(Protocol):
    local_block_ids: list[list[int]]
    do_virtual: bool


class _PushedLoads(Protocol):
    requests: dict[str, _PushedLoad]


class _SignalListener(Protocol):
    task_tracker: dict[str, object]
    """The requests for which some of the signals have come."""


class _PushedToWorker(Protocol):
    vllm_config: Any
    kv_recv_layer_thread: _SignalListener
    request_map: dict[str, str]


@dataclass(eq=False)
class _AwaitedLoad:
    request_id: str
    groups: list[list[int]]
    name: str
    """Empty if the scheduler has given it none."""
    body: str
    writers: set[str]
    """The shared ids that have yet to signal. A signal under `body` stands for them all."""
    started_at: float
    written_until: float = 0
    has_failed: bool = False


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
        wrap(
            listener,
            "update_done_task" if hasattr(listener, "update_done_task") else "update_task",
            self._count,
        )

    def _count(self, count: Callable[[str], None], req_id: str) -> None:
        count(req_id)
        if req_id not in self._listener.task_tracker:
            self._notices.append((signals.DONE, req_id))

    def recv_multipart(self) -> list[bytes]:
        import msgspec

        self._failed = {each for each in self._failed if each in self._listener.task_tracker}
        while True:
            frames: list[bytes] = self._socket.recv_multipart()
            match msgspec.msgpack.decode(frames[-1]):
                case [signals.HANDSHAKE, str(kind), list(names)]:
                    self._notices.extend((kind, str(name)) for name in names)
                case [signals.DONE | signals.FAILED as kind, str(name), *rest]:
                    sender = str(rest[-1]) if rest else ""
                    self._on_signal(kind, name := attempts.name_in(sender) + name, sender)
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
    """One decode rank's."""

    def __init__(self, worker: _PushedToWorker) -> None:
        self._worker = worker
        self._ends_request = worker.vllm_config.kv_transfer_config.kv_load_failure_policy == "fail"
        self._loads: dict[str, _AwaitedLoad] = {}
        self._by_name: dict[str, list[_AwaitedLoad]] = {}
        """By each shared id that may signal for it, alone and behind the load's name."""
        self._done_signals: Counter[str] = Counter()
        self._signalled: list[_AwaitedLoad] = []
        self._deadlines: dict[_AwaitedLoad, float] = {}
        """The earliest first. A load has none while only the proxy vouches for it."""

    def start(self, metadata: _PushedLoads) -> None:
        for request_id, given in metadata.requests.items():
            # The scheduler waits for no load of no blocks.
            if given.local_block_ids and not given.do_virtual:
                self._await(request_id, given, layerwise_samples.writers(metadata).get(request_id, 0))
        for request_id, is_open in heartbeats.proxy_calls(metadata):
            if (load := self._loads.get(request_id)) and is_open:
                self._deadlines.pop(load, None)
            elif load:
                self._renew(load)

    def _await(self, request_id: str, given: _PushedLoad, samples: int) -> None:
        """Takes over waiting for a load, since the worker has room for only one under each shared id."""
        shared_id = signals.shared_id(request_id)
        self._worker.request_map.pop(shared_id, None)
        getattr(self._worker, "_recving_metadata", {}).pop(request_id, None)
        body = shared_id.removeprefix(layerwise_samples.FIRST) if samples else shared_id
        writers = {f"{index}_{body}" for index in range(samples)} or {shared_id}
        load = _AwaitedLoad(
            request_id, given.local_block_ids, attempts.name_of(given) or "", body, writers, time.monotonic()
        )
        self._loads[request_id] = load
        self._renew(load)
        for writer in {body, *writers}:
            for name in {writer, load.name + writer}:
                self._by_name.setdefault(name, []).append(load)

    def poll(self) -> set[str]:
        """Returns the loads that are finished."""
        notices, now = state_of(self._worker.kv_recv_layer_thread, _notices), time.monotonic()
        while notices:
            self._hear(*notices.popleft(), now)
        while self._deadlines and self._deadlines[load := next(iter(self._deadlines))] < now:
            logger.warning(
                "kv-patches: no prefill server has had request %r for %.0f s", load.request_id, timeout()
            )
            self._fail(load)
        finished = {load.request_id for load in self._signalled if load.written_until <= now}
        self._signalled = [load for load in self._signalled if load.written_until > now]
        return finished

    def _hear(self, kind: object, name: str, now: float) -> None:
        if kind == signals.DONE and name in self._by_name:
            self._done_signals[name] += 1
            self._settle(name)
        for load in self._by_name.get(name, ()):
            if kind == signals.HEARTBEAT:
                self._renew(load)
            elif kind == signals.FAILED:
                self._fail(load)
            # An error that comes sooner is the transport's own.
            elif kind is _MAY_WRITE and now >= load.started_at + ascend_timeouts.SHORTEST_S:
                load.written_until = now + ascend_timeouts.longest_transfer_s()

    def _settle(self, name: str) -> None:
        if name not in self._by_name or self._done_signals[name] < len(self._by_name[name]):
            return
        del self._done_signals[name]
        for load in self._by_name.pop(name):
            writer = name.removeprefix(load.name)
            ended = set(load.writers) if writer == load.body else {writer}
            load.writers -= ended
            if not load.writers:
                ended.add(load.body)
                self._loads.pop(load.request_id, None)
                self._deadlines.pop(load, None)
                self._signalled.append(load)
            for other in {prefix + each for each in ended for prefix in ("", load.name)}:
                if load in self._by_name.get(other, ()):
                    self._by_name[other].remove(load)
                    self._settle(other)

    def _renew(self, load: _AwaitedLoad) -> None:
        if self._ends_request and not load.has_failed:
            self._deadlines.pop(load, None)
            self._deadlines[load] = time.monotonic() + timeout()

    def _fail(self, load: _AwaitedLoad) -> None:
        self._deadlines.pop(load, None)
        if not load.has_failed:
            load.has_failed = True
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
        loaded = loaded | state_of(worker, _AwaitedLoads).poll()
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
    *members(
        WORKER,
        "start_load_kv(metadata)",
        "get_finished()",
        "vllm_config",
        "kv_recv_layer_thread",
        "request_map",
    ),
    f"{_LISTENER}.task_tracker",
    "make_zmq_socket",
    "MooncakeLayerwiseConnectorMetadata.requests",
    *members("ReqMeta", "local_block_ids", "do_virtual"),
    f"{WORKER}._recving_metadata | {WORKER}.request_map",
    f"{_LISTENER}.update_done_task(req_id, ...) | {_LISTENER}.update_task(req_id, ...)",
    "vllm.config.kv_transfer:KVTransferConfig.kv_load_failure_policy",
)
HOOKS = (
    Hook(signals.MODULE, _apply, _SEAMS),
    *load_failures.hooks(signals.MODULE, "MooncakeLayerwiseConnector"),
    abandoned_loads.early_failures(signals.MODULE),
)
