"""Asks a prefill server whether it still holds a hand-off, on the ZMQ port of its handshakes.

A handshake is an empty frame and a request for one rank's metadata. A question is the same request, with
the lease in place of the empty frame. So a stock server, which ignores that frame, takes it for a handshake.
A patched one sends the frame back with its answer, from the listener's thread and without waiting for a step.
"""

import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kv_patches.connectors.nixl import releases
from kv_patches.connectors.nixl.protocols import NixlLoad, RankKey
from kv_patches.runtime import Forwarder, Inner, logger

if TYPE_CHECKING:
    import zmq

HELD, NOT_HELD, OTHER_PROMPT = b"held", b"not held", b"other prompt"
ASK_AGAIN_SECONDS = 1
IDLE_SECONDS = 20
"""A connection is closed after this long, before anything on the way forgets it."""
_HANDSHAKE_SECONDS = 5
"""How long vLLM waits for a handshake."""
_MOST_CONNECTIONS = 1 + _HANDSHAKE_SECONDS // ASK_AGAIN_SECONDS
"""To one server. So an answer may take as long as a handshake."""
_NOBLOCK, _SNDMORE = 1, 2
"""ZeroMQ's flags."""

Address = tuple[str, int]
LISTENER: ContextVar[tuple[Container[RankKey], Callable[[bytes], bytes]]] = ContextVar("listener")
"""Set in a listener's thread: the ranks that it has, and what answers a question."""


@contextlib.contextmanager
def open_socket(inner: Inner[Any]) -> Iterator[object]:
    with inner() as socket:
        answers = LISTENER.get(None)
        yield ListenerSocket(socket, *answers) if answers else socket


class ListenerSocket(Forwarder):
    """Stands in for the listener's socket, which gets only the handshakes that it survives."""

    def __init__(
        self, socket: "zmq.Socket[bytes]", ranks: Container[RankKey], answer: Callable[[bytes], bytes]
    ) -> None:
        super().__init__(socket)
        self._socket, self._ranks, self._answer = socket, ranks, answer

    def recv_multipart(self) -> Sequence[bytes]:
        while True:
            sender, *frames = message = self._socket.recv_multipart()
            if len(frames) == 2 and frames[0]:
                answer = self._answer(frames[0].partition(b" ")[2])
                _send(self._socket, sender, frames[0], answer)
            elif len(frames) == 2 and self._is_for_a_rank(frames[1]):
                return message
            else:
                logger.warning("kv-patches: refused a NIXL handshake that names no rank of this server")
                _send(self._socket, sender, b"", b"")

    def _is_for_a_rank(self, request: bytes) -> bool:
        import msgspec

        try:
            _, *rank = msgspec.msgpack.decode(request)
            return (rank[0] if len(rank) == 1 else tuple(rank)) in self._ranks
        except (msgspec.DecodeError, TypeError, ValueError):
            return False


def address_of(load: NixlLoad) -> Address:
    return load.remote.host, load.remote.port


@dataclass
class _Connections:
    sockets: list["zmq.Socket[bytes]"] = field(default_factory=list)
    """The newest last."""
    last_asked: float = 0
    silent_since: float = math.inf
    """When the newest connection was first asked after the last answer."""


class Questions:
    """No call waits or raises. A question may get lost with its connection, so the caller repeats it.

    A NAT, a firewall or a sidecar can keep a connection open that leads nowhere. So a question goes on a new
    connection once the last has been silent for a second. The older ones are still read, as the server may be
    slow.
    """

    def __init__(self) -> None:
        self._servers: dict[Address, _Connections] = {}

    def ask(self, address: Address, number: int, lease_id: str) -> None:
        """Asks the server whether it holds a lease, without waiting."""
        import zmq

        server = self._servers.setdefault(address, _Connections())
        server.last_asked = now = time.monotonic()
        # The address comes from a client, and may be none.
        with contextlib.suppress(zmq.ZMQError, ValueError):
            if not server.sockets or now >= server.silent_since + ASK_AGAIN_SECONDS:
                _keep_newest(server.sockets, _MOST_CONNECTIONS - 1)
                server.silent_since = now
                _connect(server.sockets, address)
            server.silent_since = min(server.silent_since, now)
            _send(server.sockets[-1], f"{number} {lease_id}".encode(), _handshake())

    def addresses(self) -> list[Address]:
        return list(self._servers)

    def answers(self, address: Address) -> list[tuple[int | None, bytes]]:
        """Each question's number, and its answer. A stock server's handshake has no number."""
        import zmq

        answers: list[tuple[int | None, bytes]] = []
        if (server := self._servers.get(address)) is None:
            return answers
        for socket in list(server.sockets):
            with contextlib.suppress(zmq.ZMQError, ValueError):
                while True:
                    question, answer, *_ = socket.recv_multipart(_NOBLOCK)
                    answers.append((int(question.partition(b" ")[0]) if question else None, answer))
                    if socket is server.sockets[-1]:
                        server.silent_since = math.inf
        if server.silent_since == math.inf:
            _keep_newest(server.sockets, 1)
        return answers

    def close(self, idle_seconds: float = -math.inf) -> bool:
        """Closes the connections that have been idle so long, and returns whether any is left."""
        for address, server in list(self._servers.items()):
            if time.monotonic() - server.last_asked > idle_seconds:
                _keep_newest(self._servers.pop(address).sockets, 0)
        return bool(self._servers)


class BlockSizeQuestion:
    """A handshake that asks only for a prefill server's block size. The requests that share it poll it."""

    def __init__(self, address: Address) -> None:
        import zmq

        self.size: int | None = None
        """None if the server has not said."""
        self._deadline = time.monotonic() + _HANDSHAKE_SECONDS
        self._sockets: list[zmq.Socket[bytes]] = []
        weakref.finalize(self, _keep_newest, self._sockets, 0)
        try:
            _connect(self._sockets, address)
            _send(self._sockets[0], b"", _handshake())
        except (zmq.ZMQError, ValueError):
            self.close()

    def is_open(self) -> bool:
        import msgspec
        import zmq

        try:
            handshake = msgspec.msgpack.decode(self._sockets[0].recv_multipart(zmq.NOBLOCK)[1])
            rank = releases.layout_of(releases.rank_in(handshake["agent_metadata_bytes"]))
            self.size = int(rank.block_size * (rank.splits or 1))
        except zmq.Again:
            if time.monotonic() < self._deadline:
                return True
        except (msgspec.DecodeError, AttributeError, LookupError, TypeError, ValueError):
            pass  # It has been closed, or the answer is not a handshake.
        self.close()
        return False

    def close(self) -> None:
        _keep_newest(self._sockets, 0)


@functools.cache
def _handshake() -> bytes:
    import msgspec

    return msgspec.msgpack.encode((b"get_meta_msg", *releases.first_rank()))


def _send(socket: "zmq.Socket[bytes]", *frames: bytes) -> None:
    """As `send_multipart` without waiting. That one spends most of its time on checks and on enums."""
    for frame in frames[:-1]:
        socket.send(frame, _NOBLOCK | _SNDMORE)
    socket.send(frames[-1], _NOBLOCK)


def _keep_newest(sockets: list["zmq.Socket[bytes]"], count: int) -> None:
    while len(sockets) > count:
        sockets.pop(0).close()


def _connect(sockets: list["zmq.Socket[bytes]"], address: Address) -> None:
    import zmq
    from vllm.utils.network_utils import is_valid_ipv6_address, make_zmq_path

    sockets.append(socket := zmq.Context.instance().socket(zmq.DEALER))
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.SNDHWM, 0)  # Thousands of loads may be asked about at once.
    socket.setsockopt(zmq.RCVHWM, 0)
    socket.setsockopt(zmq.IPV6, is_valid_ipv6_address(address[0]))
    socket.connect(make_zmq_path("tcp", *address))
