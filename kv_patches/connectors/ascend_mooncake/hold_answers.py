"""A prefill rank's side of `worker.ascend-leases`: what it answers to a decode rank.

| Question | The rank answers whether it holds the request, and |
| --- | --- |
| `KEEP` | if so, it reports the request as sent only after `LET_GO`, or after `KEEP_S`. |
| `LET_GO` | takes back what it has promised under that token. |
| `IS_HELD` | promises nothing. |
"""

import threading
import time
import zlib
from collections import OrderedDict
from typing import Any, NamedTuple

from kv_patches.connectors.ascend_mooncake.protocols import AnsweringThread, TaskTracker
from kv_patches.runtime import Forwarder, Inner, state_of

IS_HELD, KEEP, LET_GO = "kv-patches: is it held?", "kv-patches: keep it", "kv-patches: let it go"
KEEP_S = 60.0
"""Twice Mooncake's timeout for a read."""
REMEMBERED = 4096


class HoldAnswer(NamedTuple):
    is_held: bool
    memory: int
    kept_s: float = 0


def memory_of(rpc_port: int, addresses: object) -> int:
    import msgspec

    return zlib.crc32(msgspec.msgpack.encode((rpc_port, addresses)))


def _left_to_others(tracker: object) -> OrderedDict[str, bool]:
    """The latest requests for which this rank expects no reader."""
    return OrderedDict()


class _Promises:
    """The requests that one rank keeps for a read, whoever releases them and whenever they expire."""

    def __init__(self, tracker: TaskTracker) -> None:
        self._tracker, self._lock = tracker, threading.Lock()
        self._until: dict[tuple[str, str], float] = {}

    def keep(self, request_id: str, token: str) -> bool:
        with self._lock:
            is_kept = any(kept == request_id for kept, _ in self._until)
            if is_held := is_kept or request_id in self._tracker.reqs_to_process:
                self._until[request_id, token] = time.monotonic() + KEEP_S
        return is_held

    def let_go(self, request_id: str, token: str) -> bool:
        """Whether the request was still kept."""
        with self._lock:
            return self._until.pop((request_id, token), None) is not None

    def report(self, take_finished: Inner[set[str]]) -> set[str]:
        with self._lock:
            finished = take_finished()
            if self._until:
                now = time.monotonic()
                self._until = {key: until for key, until in self._until.items() if until > now}
                withheld = finished & {request_id for request_id, _ in self._until}
                finished -= withheld
                with self._tracker.done_task_lock:
                    self._tracker.finished_requests |= withheld
        return finished


class _AnsweringSocket(Forwarder):
    """Stands for a prefill rank's socket, and keeps the questions from the stock loop."""

    def __init__(self, thread: AnsweringThread, socket: Any) -> None:
        super().__init__(socket)
        self._thread, self._socket = thread, socket
        self._promises = state_of(thread.task_tracker, _Promises)
        self._readers: OrderedDict[str, object] = OrderedDict()

    def recv_multipart(self) -> list[bytes]:
        import msgspec

        while True:
            frames: list[bytes] = self._socket.recv_multipart()
            if (answer := self._answer(msgspec.msgpack.decode(frames[-1]))) is None:
                return frames
            is_held, *promise = answer
            memory = memory_of(self._thread.metadata.te_rpc_port, self._thread.metadata.kv_caches_base_addr)
            reply = msgspec.msgpack.encode((IS_HELD, is_held, memory, *promise))
            self._socket.send_multipart((frames[0], b"", reply))

    def _answer(self, message: object) -> tuple[float, ...] | None:
        match message:
            case [bytes(), kind, str(request_id), reader] if kind == IS_HELD:
                return (self._holds(request_id, reader),)
            case [bytes(), kind, str(request_id), reader, str(token)] if kind == KEEP:
                return (True, KEEP_S) if self._promises.keep(request_id, token) else (False, 0)
            case [bytes(), kind, str(request_id), reader, str(token)] if kind == LET_GO:
                if self._promises.let_go(request_id, token):
                    self._note_reader(request_id, reader)
                return False, 0
        return None

    def _holds(self, request_id: str, reader: object) -> bool:
        """Stock serves two kinds of plan that read a rank which has let go, while others keep the blocks.

        In one, two ranks of a decode request read this rank, and the first releases it. `reader` names the
        request in such a plan, and is None in any other. In the other, this server is configured with
        another decode TP than the reader has.
        """
        tracker = self._thread.task_tracker
        is_left = state_of(tracker, _left_to_others).pop(request_id, False)
        if not (is_left or request_id in tracker.reqs_to_process):
            return reader is not None and self._readers.get(request_id) == reader
        self._note_reader(request_id, reader)
        return True

    def _note_reader(self, request_id: str, reader: object) -> None:
        self._readers[request_id] = reader if self._readers.get(request_id, reader) == reader else None
        if len(self._readers) > REMEMBERED:
            self._readers.popitem(last=False)


def listen(inner: Inner[None], thread: AnsweringThread, sock: object) -> None:
    inner(_AnsweringSocket(thread, sock))


def report(inner: Inner[set[str]], thread: AnsweringThread) -> set[str]:
    return state_of(thread.task_tracker, _Promises).report(inner)


def leave_to_others(inner: Inner[None], tracker: object, request_id: str) -> None:
    left = state_of(tracker, _left_to_others)
    left[request_id] = True
    if len(left) > REMEMBERED:
        left.popitem(last=False)
    inner(request_id)


def hold_from_now(inner: Inner[None], thread: object, request_id: str, delay_start_time: float) -> None:
    inner(request_id, time.time())
