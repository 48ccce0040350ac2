"""One event loop for all workers, whose clock moves only when it is run, and the transports on it."""

import asyncio
import inspect
import itertools
import json
import selectors
import struct
import threading
from collections.abc import Callable, Coroutine, Sequence
from types import SimpleNamespace
from typing import Any

import httpx
import zmq
import zmq.asyncio
from fastapi import HTTPException
from fastapi.encoders import jsonable_encoder
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_utils

from kv_patches.verify import Fault

RECONNECT_S = 0.1
KEEPALIVE_PROBES_S = 9 * 75
"""How long Linux probes a silent peer."""


class _SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        self.now += timeout or 0
        return []


class SteppedLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__(clock := _SkippingSelector())
        self._clock = clock
        self.write_s: Callable[[], float] = lambda: 0.001
        self.blocked_s = 0.0
        """A function that runs in a thread sets this to return so much later."""

    def time(self) -> float:
        return self._clock.now

    def advance(self, seconds: float = 1e-6) -> None:
        self.run_until_complete(asyncio.sleep(seconds))

    def _write_to_self(self) -> None:
        """No other thread is there to wake."""

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """A write reads its blocks at its end, which is as late as a real one can."""

        async def write(seconds: float) -> Any:
            await asyncio.sleep(seconds)
            result, blocked_s, self.blocked_s = func(*args), self.blocked_s, 0
            await asyncio.sleep(blocked_s)
            return result

        return self.create_task(write(self.write_s() if executor else 0))

    def run_at_once(self, coroutine: Coroutine[Any, Any, Any], loop: object) -> "asyncio.Task[Any]":
        """In place of `run_coroutine_threadsafe`."""
        task = self.create_task(coroutine)
        self.advance()
        return task


class LoopEvent(threading.Event):
    """Whoever waits for it runs the loop."""

    def __init__(self, loop: SteppedLoop) -> None:
        super().__init__()
        self._loop = loop

    def wait(self, timeout: float | None = None) -> bool:
        for _ in range(int(timeout or 600)):
            if not self.is_set():
                self._loop.advance(1)
        if timeout is None and not self.is_set():
            raise Fault("a prefill worker has not started after ten minutes, and has raised no error")
        return self.is_set()


class QueueSocket:
    """A ROUTER, a DEALER or a monitor, as far as the connector and the patches use one."""

    def __init__(self, network: "MooncakeNetwork") -> None:
        self._network, self._inbox = network, asyncio.Queue[list[bytes]]()
        self.identity, self.rcvtimeo, self.address = b"%d" % next(network.numbers), -1, ""
        self._router: QueueSocket | None = None
        self._monitor: tuple[QueueSocket, int] | None = None
        self._dealers: dict[bytes, QueueSocket] = {}
        self._unsent: list[bytes] = []
        self._next_try: asyncio.Handle | None = None
        self._keepalive_s: int | None = None
        self._is_forgotten = False

    def __enter__(self) -> "QueueSocket":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def setsockopt(self, option: int, value: Any) -> None:
        if option == zmq.RCVTIMEO:
            self.rcvtimeo = value
        elif option == zmq.TCP_KEEPALIVE_IDLE:
            self._keepalive_s = value

    def getsockopt(self, option: int) -> int:
        assert option == zmq.EVENTS
        return 0 if self._inbox.empty() else zmq.POLLIN

    def bind_to_random_port(self, host: str) -> int:
        port = next(self._network.numbers)
        self.address = f"{host}:{port}"
        self._network.routers[self.address] = self
        return port

    def connect(self, address: str) -> None:
        self.address, self._next_try = address, self._network.loop.call_soon(self._try_to_connect)

    def _try_to_connect(self) -> None:
        if self.address in self._network.vanished:
            return
        self._router = self._network.routers.get(self.address)
        if self._router is None:
            is_accepted = self.address in self._network.behind_sidecars
            self._lose_contact(zmq.EVENT_DISCONNECTED if is_accepted else zmq.EVENT_CONNECT_RETRIED)
            return
        # A ROUTER ignores a new connection while it has a half-open one of the same identity.
        if not self._is_forgotten:
            self._router._dealers[self.identity] = self
        self._tell(zmq.EVENT_HANDSHAKE_SUCCEEDED)
        while self._unsent:
            self._router._inbox.put_nowait([self.identity, self._unsent.pop(0)])

    def _lose_contact(self, event: int) -> None:
        self._router = None
        self._tell(event)
        # A stock socket has no monitor, and tries in vain until its timeout.
        if self._monitor:
            self._next_try = self._network.loop.call_later(RECONNECT_S, self._try_to_connect)

    def disconnect(self, address: str) -> None:
        if self._next_try:
            self._next_try.cancel()
        if self._router:
            self._router._dealers.pop(self.identity, None)
        self._router = None

    def forget_connections(self, resets: bool) -> None:
        """As a NAT before this ROUTER does. It drops their packets, or else `resets` their senders."""
        while self._dealers:
            dealer = self._dealers.popitem()[1]
            dealer._is_forgotten = True
            if dealer._keepalive_s is not None:
                dealer._next_try = self._network.loop.call_later(
                    dealer._keepalive_s + (0 if resets else KEEPALIVE_PROBES_S),
                    dealer._lose_contact,
                    zmq.EVENT_DISCONNECTED,
                )

    def close(self, linger: int = 0) -> None:
        self.disconnect(self.address)
        if self._network.routers.get(self.address) is self:
            del self._network.routers[self.address]
            while self._dealers:
                self._dealers.popitem()[1]._lose_contact(zmq.EVENT_DISCONNECTED)

    def get_monitor_socket(self, events: int, address: str = "") -> "QueueSocket":
        self._monitor = QueueSocket(self._network), events
        return self._monitor[0]

    def disable_monitor(self) -> None:
        self._monitor = None

    def _tell(self, event: int) -> None:
        if self._monitor and event & self._monitor[1]:
            self._monitor[0]._inbox.put_nowait([struct.pack("=hi", event, 0), self.address.encode()])

    async def send(self, message: bytes) -> None:
        if self._is_forgotten:
            return
        if self._router:
            self._router._inbox.put_nowait([self.identity, message])
        else:
            self._unsent.append(message)

    async def send_multipart(self, frames: Sequence[bytes]) -> None:
        if dealer := self._dealers.get(frames[0]):
            dealer._inbox.put_nowait([frames[1]])

    async def recv_multipart(self) -> list[bytes]:
        return await self._inbox.get()

    async def recv(self) -> bytes:
        try:
            return (await asyncio.wait_for(self._inbox.get(), self.rcvtimeo / 1000))[0]
        except asyncio.TimeoutError:
            raise zmq.Again from None


class QueueContext(zmq.asyncio.Context):
    network: "MooncakeNetwork"

    def __init__(self) -> None:
        """It has no I/O thread."""

    def socket(self, kind: int) -> Any:
        return QueueSocket(self.network)

    def _does_nothing(self, *args: object) -> int:
        return 0

    get = set = term = __del__ = _does_nothing


def make_bootstrap_server(port: int) -> Any:
    """Early releases give it a config, which it does not read."""
    unused = dict.fromkeys(
        {"vllm_config"} & inspect.signature(mooncake_utils.MooncakeBootstrapServer).parameters.keys()
    )
    return mooncake_utils.MooncakeBootstrapServer(host="127.0.0.1", port=port, **unused)


class MooncakeNetwork:
    def __init__(self) -> None:
        self.loop, self.numbers = SteppedLoop(), itertools.count(1024)
        self.routers: dict[str, QueueSocket] = {}
        self.vanished: set[str] = set()
        """Addresses that neither answer nor refuse."""
        self.behind_sidecars: set[str] = set()
        """Addresses at which a proxy accepts each connection, and closes it if the worker has gone."""
        self.bootstrap_servers: dict[int, Any] = {}
        self.busy_until = 0.0
        """Until then a bootstrap server does what it is asked, but answers too late."""

    async def open_connection(self, host: str, port: int) -> tuple[None, Any]:
        address = f"tcp://{host}:{port}"
        if address in self.routers or address in self.behind_sidecars:
            return None, SimpleNamespace(close=bool)
        raise OSError if address in self.vanished else ConnectionRefusedError

    async def serve_http(self, request: httpx.Request) -> httpx.Response:
        server = self.bootstrap_servers.get(request.url.port or 0)
        if server is None:
            raise httpx.ConnectError("refused")
        try:
            if request.method == "GET":
                answer = await server.query()
            else:
                answer = await server.register_worker(
                    mooncake_utils.RegisterWorkerPayload(**json.loads(request.content))
                )
        except HTTPException as error:
            return httpx.Response(error.status_code, text=error.detail)
        limit = request.extensions["timeout"]["read"]
        await asyncio.sleep(min(limit, self.busy_until - self.loop.time()))
        if self.loop.time() < self.busy_until - 1e-6:
            raise httpx.ReadTimeout("")
        return httpx.Response(200, json=jsonable_encoder(answer))
