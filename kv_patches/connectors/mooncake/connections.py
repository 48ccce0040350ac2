"""A decode rank's connections to prefill workers, each with the monitor that tells of its events.

The connector opens a socket for each pull, and a monitor would nearly double what that costs. So a connection
whose pull has succeeded serves later pulls, one at a time. It does so only for `REUSE_S`: an older one may
have been dropped by a NAT, or reach a proxy's limit on age, where the connector's new one would work.
"""

import asyncio
import uuid
from collections.abc import Callable
from typing import Any

import zmq
import zmq.asyncio

REUSE_S = 1.0

_OPTIONS = {
    # A frozen worker accepts the connection, and completes the handshake when it wakes.
    zmq.HANDSHAKE_IVL: 0,
    zmq.RECONNECT_IVL_MAX: 1000,
    # A NAT forgets an idle connection, and a host that has restarted says so only when it is sent something.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 60,
}


class Connection:
    def __init__(self, context: Any, connect: Callable[[object], object]) -> None:
        """`connect(context)` is vLLM's way to make the socket and connect it."""
        self._context = context
        self._sockets: list[zmq.asyncio.Socket] = []
        self.expiry: asyncio.Task[None] | None = None
        """It starts when the first pull has succeeded."""
        try:
            connect(self)
        except Exception:
            self.close()
            raise

    def socket(self, socket_type: int) -> zmq.asyncio.Socket:
        """Makes the socket in place of the context, since options count only if set before it connects."""
        self.dealer: zmq.asyncio.Socket = self._context.socket(socket_type)
        self._sockets.append(self.dealer)
        name = f"kv-patches-{uuid.uuid4().hex}"
        self.dealer.setsockopt(zmq.IDENTITY, name.encode())
        for option, value in _OPTIONS.items():
            self.dealer.setsockopt(option, value)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        # The default address is made from a file descriptor, which a closing socket may still have.
        self.events = self.dealer.get_monitor_socket(events, f"inproc://{name}")
        self._sockets.append(self.events)
        return self.dealer

    def has_news(self) -> bool:
        """Whether an event or a message waits."""
        return any(int(each.getsockopt(zmq.EVENTS)) & zmq.POLLIN for each in self._sockets)

    def close(self) -> None:
        try:
            # ZeroMQ's I/O thread would block on an event that nobody can receive.
            if len(self._sockets) > 1:
                self.dealer.disable_monitor()
        finally:
            for socket in reversed(self._sockets):
                socket.close(linger=0)


class IdleConnections:
    """Those of one decode rank that no pull is using. Only its receiver loop uses this."""

    def __init__(self, worker: object) -> None:
        self._by_address: dict[str, list[Connection]] = {}

    def take(self, address: str) -> Connection | None:
        while idle := self._by_address.get(address):
            connection = idle[-1]
            self._remove(address, connection)
            if not connection.has_news():
                return connection
            connection.close()
        return None

    def keep(self, address: str, connection: Connection) -> None:
        if connection.expiry is None:
            # A worker that shuts down cancels its tasks, and then waits until every socket is closed.
            connection.expiry = asyncio.create_task(asyncio.sleep(REUSE_S))
            connection.expiry.add_done_callback(lambda _: self._expire(address, connection))
        if connection.expiry.done():
            connection.close()
        else:
            self._by_address.setdefault(address, []).append(connection)

    def _expire(self, address: str, connection: Connection) -> None:
        if connection in self._by_address.get(address, ()):
            self._remove(address, connection)
            connection.close()

    def _remove(self, address: str, connection: Connection) -> None:
        self._by_address[address].remove(connection)
        if not self._by_address[address]:
            del self._by_address[address]
