"""The decode side of `worker.ascend-layerwise-failures`.

1. A failed signal fails the load at once. It also counts as that rank's done signal, so the load finishes
   when the last prefill rank has stopped writing. A stock rank may send it while its transport still tries,
   so then the load finishes only when that transport has given up.
2. A load is given up when nobody has had its request for a time, as `heartbeats` says. It fails and finishes
   once `grants` shows that no write can come, or else at its signals.
3. Under the policy `fail` its request ends at once. Under `recompute` it waits for that too, since it would
   leave blocks of its prefix hit to a late write.
4. A load finishes at the signals under its own name, as `decode_legs` says. Those under the shared id do
   not say which attempt they are for, so they finish the loads under it only when there is one for each.
5. A load for `n` samples has a writer for each, and waits for them all, so that no write comes later.
"""

import threading
import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from kv_patches.connectors.ascend_layerwise import grants, releases, signals
from kv_patches.connectors.ascend_layerwise.decode_legs import FIRST, OPEN, UNSENT
from kv_patches.connectors.ascend_layerwise.heartbeats import timeout
from kv_patches.connectors.ascend_layerwise.protocols import (
    LayerwiseMeta,
    LayerwiseStep,
    LayerwiseWorker,
    SignalListener,
)
from kv_patches.connectors.ascend_mooncake import questions
from kv_patches.engine import added_fields
from kv_patches.runtime import Forwarder, Inner, logger, state_of
from kv_patches.transfer import ascend_timeouts, load_failures

LISTENER = "KVCacheRecvingLayerThread"
_MAY_WRITE = object()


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

    def __init__(self, listener: SignalListener, socket: Any) -> None:
        super().__init__(socket)
        self._listener, self._socket = listener, socket
        self._notices = state_of(listener, _notices)
        self._grants = state_of(listener, grants.Grants)
        self._failed: set[str] = set()

    def recv_multipart(self) -> list[bytes]:
        import msgspec

        self._failed = {each for each in self._failed if each in self._listener.task_tracker}
        while True:
            frames: list[bytes] = self._socket.recv_multipart()
            match msgspec.msgpack.decode(frames[-1]):
                case [questions.HANDSHAKE, grants.MAY_WRITE, str(writer), list(names)]:
                    refused = self._grants.answer(writer, [*map(str, names)])
                    self._socket.send_multipart((frames[0], b"", msgspec.msgpack.encode(refused)))
                case [questions.HANDSHAKE, str(kind), list(names)]:
                    self._notices.extend((kind, str(name)) for name in names)
                case [signals.DONE | signals.FAILED as kind, str(name), *rest]:
                    sender = str(rest[-1]) if rest else ""
                    self._on_signal(kind, name := signals.name_in(sender) + name, sender)
                    return [*frames[:-1], msgspec.msgpack.encode((signals.DONE, name, *rest))]
                case _:
                    return frames

    def _on_signal(self, kind: bytes, name: str, sender: str) -> None:
        if kind == signals.FAILED:
            logger.warning("kv-patches: a prefill rank has failed to send request %r", name)
            self._failed.add(name)
            if not sender.endswith(signals.HAS_STOPPED):
                self._notices.append((_MAY_WRITE, name))
        else:
            self._grants.note_done_signal(name)
        # Again with each later signal, since the first may come before the worker has heard of the load.
        if name in self._failed:
            self._notices.append((signals.FAILED, name))


class AwaitedLoads:
    """One decode rank's."""

    def __init__(self, worker: LayerwiseWorker) -> None:
        self._worker = worker
        self._ends_request = worker.vllm_config.kv_transfer_config.kv_load_failure_policy == "fail"
        self._loads: dict[str, _AwaitedLoad] = {}
        self._by_name: dict[str, list[_AwaitedLoad]] = {}
        """By each shared id that may signal for it, alone and behind the load's name."""
        self._done_signals: Counter[str] = Counter()
        self._signalled: list[_AwaitedLoad] = []
        self._deadlines: dict[_AwaitedLoad, float] = {}
        """The earliest first. A load has none while only the proxy vouches for it."""
        self._overdue: set[_AwaitedLoad] = set()

    def start(self, inner: Inner[None], metadata: LayerwiseStep) -> None:
        inner(metadata)
        for request_id, given in metadata.requests.items():
            # The scheduler waits for no load of no blocks.
            if given.local_block_ids and not given.do_virtual:
                self._await(request_id, given)
        for request_id, call in getattr(metadata, added_fields.PROXY_CALLS, ()):
            if (load := self._loads.get(request_id)) is None:
                continue
            if call == OPEN:
                self._deadlines.pop(load, None)
            elif call == UNSENT:
                logger.warning("kv-patches: the proxy has sent no prefill leg for request %r", request_id)
                self._end_unwritten(load)
            else:
                self._renew(load)

    def _await(self, request_id: str, given: LayerwiseMeta) -> None:
        """Takes over waiting for a load, since the worker has room for only one under each shared id."""
        shared_id = signals.shared_id(request_id)
        self._worker.request_map.pop(shared_id, None)
        releases.noted_loads(self._worker).pop(request_id, None)
        body, writers = shared_id, {shared_id}
        if (samples := getattr(given, added_fields.WRITERS, 1)) > 1:
            body = shared_id.removeprefix(FIRST)
            writers = {f"{index}_{body}" for index in range(samples)}
        load = _AwaitedLoad(
            request_id, given.local_block_ids, signals.name_of(given), body, writers, time.monotonic()
        )
        self._loads[request_id] = load
        self._grants.start = load.name[: grants.START_DIGITS]
        self._renew(load)
        for writer in {body, *writers}:
            for name in {writer, load.name + writer}:
                self._by_name.setdefault(name, []).append(load)

    def poll(self, inner: Inner[tuple[set[str], set[str]]]) -> tuple[set[str], set[str]]:
        sent, loaded = inner()
        notices, now = state_of(self._worker.kv_recv_layer_thread, _notices), time.monotonic()
        while notices:
            self._hear(*notices.popleft(), now)
        while self._deadlines and self._deadlines[load := next(iter(self._deadlines))] < now:
            logger.warning(
                "kv-patches: no prefill server has had request %r for %.0f s", load.request_id, timeout()
            )
            del self._deadlines[load]
            self._overdue.add(load)
            if self._ends_request:
                self._fail(load)
        for load in list(self._overdue) if self._overdue and self._grants.knows_writers else ():
            if load.name and self._grants.give_up([load.name + each for each in (load.body, *load.writers)]):
                self._end_unwritten(load)
        finished = {load.request_id for load in self._signalled if load.written_until <= now}
        self._signalled = [load for load in self._signalled if load.written_until > now]
        return sent, loaded | finished

    @property
    def _grants(self) -> grants.Grants:
        return state_of(self._worker.kv_recv_layer_thread, grants.Grants)

    def _end_unwritten(self, load: _AwaitedLoad) -> None:
        """Fails and finishes a load that nobody can write."""
        self._fail(load)
        self._hear(signals.DONE, load.name + load.body, time.monotonic())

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
                self._overdue.discard(load)
                self._signalled.append(load)
            for other in {prefix + each for each in ended for prefix in ("", load.name)}:
                if load in self._by_name.get(other, ()):
                    self._by_name[other].remove(load)
                    self._settle(other)

    def _renew(self, load: _AwaitedLoad) -> None:
        self._overdue.discard(load)
        self._deadlines.pop(load, None)
        self._deadlines[load] = time.monotonic() + timeout()

    def _fail(self, load: _AwaitedLoad) -> None:
        if not load.has_failed:
            load.has_failed = True
            # Any block ends the request. The first ones may be other requests' too.
            groups = [group[-1:] for group in load.groups] if self._ends_request else load.groups
            load_failures.report(self._worker, load.request_id, groups)


def listen(make_socket: Inner[object]) -> object:
    thread: Any = threading.current_thread()
    is_listener = any(cls.__name__ == LISTENER for cls in type(thread).__mro__)
    return _SignalSocket(thread, make_socket()) if is_listener else make_socket()


def count_signal(count: Inner[None], listener: SignalListener, req_id: str) -> None:
    count(req_id)
    if req_id not in listener.task_tracker:
        state_of(listener, grants.Grants).note_complete(req_id)
        state_of(listener, _notices).append((signals.DONE, req_id))
