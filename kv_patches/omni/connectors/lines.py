"""A receiver's control connections to its senders.

- A line belongs to one thread for one exchange, and to the pool in between. So `close` can close
  every idle line, and ending the ZMQ context wakes the threads that have the others.
- A message is sent only on a connection that is up, and is never queued for a later one. So a
  caller knows whether the sender may have it.
- A refused or lost connection fails the exchange at once.
- A sender that lets a query time out gets only a short wait for a while, or until it answers. The
  engine polls all of its senders from one thread.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import zmq

from kv_patches.runtime import logger

MAX_IDLE_LINES = 64
MAX_SUSPECTS = 1024
SUSPECT_FOR_S = 30.0
SUSPECT_WAIT_S = 0.25

_NOW, _MORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)
_OPTIONS = {
    zmq.LINGER: 0,
    zmq.IMMEDIATE: 1,
    # How often a waiting thread looks at its connection and its deadline.
    zmq.RCVTIMEO: 100,
    # A new connection must not be mistaken for the one that carried the message.
    zmq.RECONNECT_IVL: 3_600_000,
    # Notices a host that has vanished within a minute.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 30,
    zmq.TCP_KEEPALIVE_INTVL: 10,
    zmq.TCP_KEEPALIVE_CNT: 3,
}


class Unanswered(zmq.Again):
    """The connector counts it as a timeout."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.strerror = reason


class Unreachable(Unanswered):
    """Waiting longer would not help."""


class Line:
    def __init__(self, context: Any, address: str, deadline: float) -> None:
        self.address = address
        self._socket = context.socket(zmq.DEALER)
        try:
            self._connect(deadline)
        except zmq.ZMQError:
            self.close()
            raise

    def _connect(self, deadline: float) -> None:
        for option, value in _OPTIONS.items():
            self._socket.setsockopt(option, value)
        failures = self._socket.get_monitor_socket(zmq.EVENT_CONNECT_RETRIED, f"inproc://{uuid.uuid4()}")
        try:
            self._socket.connect(self.address)
            watched = [(self._socket, zmq.POLLOUT), (failures, zmq.POLLIN)]
            ready = dict(zmq.zmq_poll(watched, max(int((deadline - time.monotonic()) * 1000), 0)))
        finally:
            # An ended context has stopped the monitor itself.
            with contextlib.suppress(zmq.ContextTerminated):
                self._socket.disable_monitor()
            failures.close(linger=0)
        if failures in ready:
            raise Unreachable(f"could not connect to {self.address}")
        if not ready:
            raise Unanswered(f"{self.address} did not accept a connection in time")

    @property
    def connected(self) -> bool:
        return bool(self._socket.getsockopt(zmq.EVENTS) & int(zmq.POLLOUT))

    def send(self, message: bytes) -> None:
        """Raises `zmq.Again` if the connection is down."""
        # The empty frame is what a REQ socket would add.
        self._socket.send(b"", _NOW | _MORE)
        self._socket.send(message, _NOW)

    def receive(self, deadline: float) -> bytes:
        while True:
            try:
                if frame := self._socket.recv():
                    return frame
            except zmq.Again:
                if not self.connected:
                    raise Unreachable(f"lost the connection to {self.address}") from None
            if time.monotonic() >= deadline:
                raise Unanswered(f"{self.address} did not answer in time")

    def close(self) -> None:
        self._socket.close(linger=0)


class Lines:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._idle: list[Line] = []
        self._suspects: dict[str, float] = {}
        self._closed = False

    def send(self, address: str, message: bytes, deadline: float) -> Line:
        """The line that took the message, to give back or close. If it raises, nothing was sent."""
        while line := self._take_idle(address):
            try:
                return _sent(line, message)
            except zmq.Again:
                continue
        return _sent(Line(self._context, address, deadline), message)

    def _take_idle(self, address: str) -> Line | None:
        with self._lock:
            if self._closed:
                raise Unreachable("the connector is closed")
            for index in reversed(range(len(self._idle))):
                if self._idle[index].address == address:
                    return self._idle.pop(index)
        return None

    def give_back(self, line: Line) -> None:
        """For a line on which nothing is owed."""
        with self._lock:
            self._suspects.pop(line.address, None)
            self._idle.append(line)
            if self._closed or len(self._idle) > MAX_IDLE_LINES:
                self._idle.pop(0).close()

    def ask(self, address: str, message: bytes, timeout_s: float) -> bytes:
        deadline = time.monotonic() + timeout_s
        line = self.send(address, message, deadline)
        try:
            reply = line.receive(deadline)
        except zmq.ZMQError:
            line.close()
            raise
        self.give_back(line)
        return reply

    def query(self, address: str, message: bytes, timeout_s: float) -> bytes:
        """As `ask`, for a message that a healthy sender answers at once."""
        suspect = time.monotonic() < self._suspects.get(address, 0.0)
        try:
            return self.ask(address, message, min(timeout_s, SUSPECT_WAIT_S) if suspect else timeout_s)
        except Unanswered as reason:
            if not suspect:
                logger.warning("kv-patches: a sender cannot be asked for its payloads: %s", reason)
                with self._lock:
                    self._suspects[address] = time.monotonic() + SUSPECT_FOR_S
                    if len(self._suspects) > MAX_SUSPECTS:
                        del self._suspects[next(iter(self._suspects))]
            raise

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()


def _sent(line: Line, message: bytes) -> Line:
    try:
        line.send(message)
    except zmq.ZMQError:
        line.close()
        raise
    return line


Ask = Callable[[str, bytes, float], bytes]


class Exchange:
    """What the connector takes for a REQ socket, for one query or one pull."""

    def __init__(self, lines: Lines, address: str, query_prefix: bytes) -> None:
        self._lines, self._address, self._query_prefix = lines, address, query_prefix
        self._message, self._timeout_s = b"", 0.0
        self.pull: Ask = lines.ask

    def setsockopt(self, option: int, value: int) -> None:
        if option == zmq.RCVTIMEO:
            self._timeout_s = value / 1000

    def send(self, message: bytes) -> None:
        self._message = message

    def recv(self) -> bytes:
        ask = self._lines.query if self._message.startswith(self._query_prefix) else self.pull
        return ask(self._address, self._message, self._timeout_s)
