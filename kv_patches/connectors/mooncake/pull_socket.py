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
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from kv_patches.connectors.mooncake.connections import Connection, IdleConnections
from kv_patches.connectors.mooncake.late_writes import is_refused
from kv_patches.connectors.mooncake.unsettled import Unsettled
from kv_patches.engine.added_fields import WITHDRAWN
from kv_patches.runtime import state_of

LOOK_UP_S = 5
"""How often the bootstrap server is asked for a worker whose address neither answers nor refuses."""
REFUSED_S = 3
"""How long a pull that has not been sent outlasts refusals, as from a sidecar that is restarting."""


class PullSocket:
    """Use it in a `with` statement, as the socket itself."""

    def __init__(self, context: Any, pulls: Unsettled, connect: Callable[[object], object]) -> None:
        self._context, self._address, self._pulls = context, pulls.address.now, pulls
        self._sent, self._retries, self._has_had_trouble = False, True, False
        self._old_addresses: set[bytes] = set()
        self._withdrawn: set[str] = set()
        self._errands: list[asyncio.Future[Any] | asyncio.TimerHandle] = []
        self._idle = state_of(pulls.worker, IdleConnections)
        self._connection = self._idle.take(self._address) or Connection(context, connect)
        self._socket = self._connection.dealer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def __enter__(self) -> "PullSocket":
        return self

    def __exit__(self, error: object, *details: object) -> None:
        self._pulls.departures.listeners.discard(self._withdraw)
        for errand in self._errands:
            errand.cancel()
        # After anything but a plain success, the worker may send one more answer.
        if self._pulls.have_succeeded() and not (error or self._withdrawn or self._has_had_trouble):
            self._idle.keep(self._address, self._connection)
        else:
            self._connection.close()

    def get_monitor_socket(self, *events: object) -> zmq.asyncio.Socket:
        """From 0.35 the connector gives up at any event. Here it does so only before the pull is sent."""
        self._retries = False
        monitor: zmq.asyncio.Socket = self._context.socket(zmq.PAIR)
        return monitor

    def disable_monitor(self) -> None:
        """The connector's monitor has no events."""

    async def send(self, pull: bytes) -> None:
        self._pull, loop = pull, asyncio.get_running_loop()
        self._watching = self._start(self._watch())
        if self._connection.expiry:  # It has served a pull, so its handshake is complete.
            await self._send_pull()
        else:
            self._errands.append(
                loop.call_later(LOOK_UP_S, lambda: self._start(self._look_up_while_silent()))
            )

    async def _send_pull(self) -> None:
        self._sent = True
        await self._socket.send(self._pull)
        self._pulls.departures.listeners.add(self._withdraw)
        self._withdraw()

    def _start(self, errand: Awaitable[Any]) -> asyncio.Future[Any]:
        self._errands.append(future := asyncio.ensure_future(errand))
        return future

    async def recv(self) -> bytes:
        while True:
            answer, watching = asyncio.ensure_future(self._socket.recv()), self._watching
            try:
                await asyncio.wait(
                    (answer, watching, self._pulls.is_cut_off), return_when=asyncio.FIRST_COMPLETED
                )
                if answer.done():
                    return answer.result()
                reason = watching.result() if watching.done() else f"{self._address} can no longer write"
                self._pulls.fail(reason)
                raise ConnectionError(reason)
            except zmq.Again:
                self._pulls.fail(f"{self._address} has not answered for {self._socket.rcvtimeo // 1000} s")
                if not (self._sent and self._pulls.is_in_doubt()):
                    raise
            finally:
                answer.cancel()

    async def _watch(self) -> str:
        """Sends the pull. Returns, with the reason, if it cannot be sent or the worker has died."""
        now = asyncio.get_running_loop().time
        patient_until = now() + REFUSED_S
        while True:
            message = parse_monitor_message(await self._connection.events.recv_multipart())
            event = message["event"]
            if message["endpoint"] in self._old_addresses:
                continue
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                if not self._sent:
                    await self._send_pull()
                continue
            self._has_had_trouble = True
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
        old = self._address
        if await self._pulls.address.has_moved() and not self._sent:
            new = self._pulls.address.now
            self._socket.disconnect(self._address)
            self._old_addresses = self._old_addresses - {new.encode()} | {self._address.encode()}
            self._socket.connect(new)
            self._address, self._has_had_trouble = new, True
        return self._address != old

    async def _look_up_while_silent(self) -> None:
        """Asks the bootstrap server until the pull is sent, since a server that has moved may not refuse."""
        while not self._sent:
            await self._follow()
            await asyncio.sleep(LOOK_UP_S)

    def _withdraw(self) -> None:
        """Names the requests that have ended. It is a pull of no request, which stock does not answer."""
        if names := self._pulls.departed() - self._withdrawn:
            self._withdrawn |= names
            fields = msgspec.msgpack.decode(self._pull) | {"req_blocks": {}, WITHDRAWN: list(names)}
            # The layerwise mode of 0.36 would answer it as if the pull were over.
            if not fields.get("protocol_version"):
                self._start(self._socket.send(msgspec.msgpack.encode(fields)))
