"""The socket on which a decode rank asks one prefill worker for KV, and waits for its answers.

A worker that has been asked may write to the blocks until it has answered, however late: a stock one
ignores a withdrawal. So the connector's loop is never told of a timeout or a lost connection while
that is possible. Its `recv` raises only when nothing can write any more:

1. The pull was never sent. It is kept here until the worker has completed ZeroMQ's handshake.
2. The worker's process has gone, or this rank has closed the engine that the pull names (`late_writes`).

Until then a timeout or a lost connection fails the requests, and the socket goes on listening. It
reconnects under the same identity, so that a late answer still finds it.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from kv_patches.connectors.mooncake.late_writes import is_refused
from kv_patches.connectors.mooncake.pull_fields import WITHDRAWN

SOCKETS_PER_PULL = 4
"""Its own, both ends of its monitor, and the connector's monitor."""
LOOK_UP_S = 5
"""How often the bootstrap server is asked for a worker whose address neither answers nor refuses."""
REFUSED_S = 3
"""How long a pull that has not been sent outlasts refusals, as from a sidecar that is restarting."""

_OPTIONS = {
    # A frozen worker accepts the connection, and completes the handshake when it wakes.
    zmq.HANDSHAKE_IVL: 0,
    zmq.RECONNECT_IVL_MAX: 1000,
    # A NAT forgets an idle connection, and a host that has restarted says so only when it is sent something.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 60,
}


class AskedPulls(Protocol):
    is_cut_off: asyncio.Event

    def fail(self, reason: str) -> None:
        """Contact is lost, so the requests fail. Their blocks stay taken."""

    def is_in_doubt(self) -> bool:
        """Whether a request that has failed has blocks which may still be written."""

    async def worker_has_gone(self) -> bool: ...

    async def new_address(self) -> str | None:
        """Where the worker is now, if its server has restarted."""

    def departures(self) -> AsyncIterator[list[str]]:
        """The requests that end before they are answered."""


class PullSocket:
    """Use it in a `with` statement, as the socket itself."""

    def __init__(
        self,
        context: zmq.asyncio.Context,
        address: str,
        pulls: AskedPulls,
        connect: Callable[[object], object],
    ) -> None:
        """`connect(context)` is vLLM's way to make the socket and connect it."""
        self._context, self._address, self._pulls = context, address, pulls
        self._sent = False
        self._old_addresses: set[bytes] = set()
        self._retries = True
        self._timeout_s = 0.0
        self._tasks: list[asyncio.Task[str]] = []
        self._errands: list[asyncio.Task[None]] = []
        self._sockets: list[zmq.asyncio.Socket] = []
        try:
            connect(self)
        except Exception:
            self.__exit__()
            raise

    def socket(self, socket_type: int) -> zmq.asyncio.Socket:
        """Makes the socket in place of the context, since options count only if set before it connects."""
        self._socket = self._context.socket(socket_type)
        self._sockets.append(self._socket)
        name = f"kv-patches-{uuid.uuid4().hex}"
        self._socket.setsockopt(zmq.IDENTITY, name.encode())
        for option, value in _OPTIONS.items():
            self._socket.setsockopt(option, value)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        # The default address is made from a file descriptor, which a closing socket may still have.
        self._events = self._socket.get_monitor_socket(events, f"inproc://{name}")
        self._sockets.append(self._events)
        return self._socket

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def __enter__(self) -> "PullSocket":
        return self

    def __exit__(self, *error: object) -> None:
        for task in (*self._tasks, *self._errands):
            task.cancel()
        try:
            # ZeroMQ's I/O thread would block on an event that nobody can receive.
            if len(self._sockets) > 1:
                self._socket.disable_monitor()
        finally:
            for socket in reversed(self._sockets):
                socket.close(linger=0)

    def get_monitor_socket(self, *events: object) -> zmq.asyncio.Socket:
        """From 0.35 the connector gives up at any event. Here it does so only before the pull is sent."""
        self._retries = False
        return self._context.socket(zmq.PAIR)

    def disable_monitor(self) -> None:
        """The connector's monitor has no events."""

    async def send(self, pull: bytes) -> None:
        self._timeout_s = self._socket.rcvtimeo / 1000
        self._tasks = [asyncio.create_task(self._watch(pull)), asyncio.create_task(self._await_cut_off())]
        self._errands.append(asyncio.create_task(self._look_up_while_silent()))

    async def recv(self) -> bytes:
        while True:
            answer = asyncio.ensure_future(self._socket.recv())
            try:
                await asyncio.wait((answer, *self._tasks), return_when=asyncio.FIRST_COMPLETED)
                if answer.done():
                    return answer.result()
                reason = next(task.result() for task in self._tasks if task.done())
                self._pulls.fail(reason)
                raise ConnectionError(reason)
            except zmq.Again:
                self._pulls.fail(f"{self._address} has not answered for {self._timeout_s:.0f} s")
                if not (self._sent and self._pulls.is_in_doubt()):
                    raise
            finally:
                answer.cancel()

    async def _watch(self, pull: bytes) -> str:
        """Sends the pull. Returns, with the reason, if it cannot be sent or the worker has died."""
        now = asyncio.get_running_loop().time
        patient_until = now() + REFUSED_S
        while True:
            message = parse_monitor_message(await self._events.recv_multipart())
            event = message["event"]
            if message["endpoint"] in self._old_addresses:
                continue
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                if not self._sent:
                    self._sent = True
                    await self._socket.send(pull)
                    self._errands.append(asyncio.create_task(self._withdraw(pull)))
                continue
            if not self._sent:
                is_lost = (not self._retries or await is_refused(self._address)) and not await self._follow()
                if is_lost and not (self._retries and now() < patient_until):
                    return f"{self._address} cannot be reached"
            elif event == zmq.EVENT_DISCONNECTED:
                # An answer that came just before is read first.
                await asyncio.sleep(0.01)
                self._pulls.fail(f"the connection to {self._address} has broken")
            elif await self._pulls.worker_has_gone():
                return f"the prefill worker at {self._address} has gone"

    async def _follow(self) -> bool:
        """Whether the worker has moved. Nothing has been sent to its old address."""
        old, new = self._address, await self._pulls.new_address()
        if new and not self._sent:
            self._socket.disconnect(self._address)
            self._old_addresses = self._old_addresses - {new.encode()} | {self._address.encode()}
            self._socket.connect(new)
            self._address = new
        return self._address != old

    async def _look_up_while_silent(self) -> None:
        """Asks the bootstrap server until the pull is sent, since a server that has moved may not refuse."""
        while True:
            await asyncio.sleep(LOOK_UP_S)
            if self._sent:
                return
            await self._follow()

    async def _withdraw(self, pull: bytes) -> None:
        async for names in self._pulls.departures():
            fields = msgspec.msgpack.decode(pull) | {"req_blocks": {}, WITHDRAWN: names}
            # The layerwise mode of 0.36 would answer it as if the pull were over.
            if not fields.get("protocol_version"):
                await self._socket.send(msgspec.msgpack.encode(fields))

    async def _await_cut_off(self) -> str:
        await self._pulls.is_cut_off.wait()
        return f"{self._address} can no longer write"
