"""A receiver's control connections to its senders.

- A connection belongs to one thread for one request and its reply, and is idle in between. So `close`
  can close the idle ones, and ending the ZMQ context wakes the threads that have the others.
- A message is sent only on a connection that is up, and is never queued for a later one. So a
  caller knows whether the sender may have it.
- A refused or lost connection fails the request at once.
- The engine polls all of its senders from one thread. So once a sender has let a query time out, its
  queries get only a short wait, and a background thread gives it the long one. Any answer, however
  slow, restores the full wait.
"""

import contextlib
import math
import threading
import time
import uuid
from collections.abc import Callable

import zmq
from vllm_omni.distributed.omni_connectors.connectors.mooncake_transfer_engine_connector import QUERY_INFO

from kv_patches.omni.connectors.protocols import TransferEngineConnector
from kv_patches.runtime import logger

MAX_IDLE_CONNECTIONS = 64
MAX_SILENT_SENDERS = 64
SHORT_WAIT_S = 0.25
LONG_WAIT_S = 30.0
WARN_EVERY_S = 30.0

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


class SenderConnection:
    def __init__(self, context: zmq.Context, address: str, deadline: float) -> None:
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
        """If the connection is down, it closes and raises `zmq.Again`."""
        try:
            # The empty frame is what a REQ socket would add.
            self._socket.send(b"", _NOW | _MORE)
            self._socket.send(message, _NOW)
        except zmq.ZMQError:
            self.close()
            raise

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


class SenderConnections:
    def __init__(self, connector: TransferEngineConnector) -> None:
        self._context = connector.zmq_ctx
        self._lock = threading.Lock()
        self._idle: list[SenderConnection] = []
        self._silent: set[str] = set()
        self._warned_at = -math.inf
        self._closed = False

    def send(self, address: str, message: bytes, deadline: float) -> SenderConnection:
        """The connection that took the message, to give back or close. If it raises, nothing was sent."""
        while connection := self._take_idle(address):
            with contextlib.suppress(zmq.Again):
                connection.send(message)
                return connection
        connection = SenderConnection(self._context, address, deadline)
        connection.send(message)
        return connection

    def _take_idle(self, address: str) -> SenderConnection | None:
        with self._lock:
            if self._closed:
                raise Unreachable("the connector is closed")
            for index in reversed(range(len(self._idle))):
                if self._idle[index].address == address:
                    return self._idle.pop(index)
        return None

    def give_back(self, connection: SenderConnection) -> None:
        """Keeps a connection for reuse, once its reply has come."""
        with self._lock:
            self._silent.discard(connection.address)
            self._idle.append(connection)
            if self._closed or len(self._idle) > MAX_IDLE_CONNECTIONS:
                self._idle.pop(0).close()

    def ask(self, address: str, message: bytes, timeout_s: float) -> bytes:
        deadline = time.monotonic() + timeout_s
        connection = self.send(address, message, deadline)
        try:
            reply = connection.receive(deadline)
        except zmq.ZMQError:
            connection.close()
            raise
        self.give_back(connection)
        return reply

    def query(self, address: str, message: bytes, timeout_s: float) -> bytes:
        """As `ask`, for a message that a healthy sender answers at once and that may be repeated."""
        silent = address in self._silent
        try:
            return self.ask(address, message, min(timeout_s, SHORT_WAIT_S) if silent else timeout_s)
        except Unanswered as reason:
            if time.monotonic() - self._warned_at > WARN_EVERY_S:
                self._warned_at = time.monotonic()
                logger.warning("kv-patches: a sender cannot be asked for its payloads: %s", reason)
            if not (silent or isinstance(reason, Unreachable)):
                self._wait_in_background(address, message)
            raise

    def _wait_in_background(self, address: str, message: bytes) -> None:
        def wait() -> None:
            try:
                with contextlib.suppress(zmq.ZMQError):
                    self.ask(address, message, LONG_WAIT_S)
            finally:
                self._silent.discard(address)

        with self._lock:
            if address in self._silent or len(self._silent) >= MAX_SILENT_SENDERS:
                return
            self._silent.add(address)
        threading.Thread(target=wait, name="kv-patches-silent-sender", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()


class RequestSocket:
    """What the connector takes for a REQ socket, for one query or one pull."""

    def __init__(self, connections: SenderConnections, address: str) -> None:
        self._connections, self._address = connections, address
        self._message, self._timeout_s = b"", 0.0
        self.pull: Callable[[str, bytes, float], bytes] = connections.ask

    def setsockopt(self, option: int, value: int) -> None:
        if option == zmq.RCVTIMEO:
            self._timeout_s = value / 1000

    def send(self, message: bytes) -> None:
        self._message = message

    def recv(self) -> bytes:
        ask = self._connections.query if self._message.startswith(QUERY_INFO) else self.pull
        return ask(self._address, self._message, self._timeout_s)
