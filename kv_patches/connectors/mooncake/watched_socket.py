"""A ZeroMQ socket that notices when its peer is gone, where a plain one would reconnect for ever."""

import asyncio
import uuid
from typing import Any

import zmq

SOCKETS_PER_WATCH = 3
"""The socket, and both ends of its monitor."""


class WatchedSocket:
    """Use it in a `with` statement, as the socket itself."""

    def __init__(self, socket: Any) -> None:
        self._socket = socket

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def __enter__(self) -> "WatchedSocket":
        # The default address is made from a file descriptor, which a closing socket may still have.
        address = f"inproc://kv-patches-{uuid.uuid4().hex}"
        try:
            self._events = self._socket.get_monitor_socket(
                zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED, address
            )
        except zmq.ZMQError:
            self._socket.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # ZeroMQ's I/O thread would block on an event that nobody can receive.
        try:
            self._socket.disable_monitor()
        finally:
            self._events.close(linger=0)
            self._socket.close()

    async def recv(self) -> bytes:
        reply = asyncio.ensure_future(self._socket.recv())
        event = asyncio.ensure_future(self._events.poll())
        try:
            await asyncio.wait((reply, event), return_when=asyncio.FIRST_COMPLETED)
            if reply.done():
                return reply.result()
            event.result()
            raise ConnectionError("the prefill worker has closed or refused the connection")
        finally:
            reply.cancel()
            event.cancel()
