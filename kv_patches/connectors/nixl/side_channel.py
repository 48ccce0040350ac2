"""Asks a prefill server whether it still holds a hand-off, on the ZMQ port of its handshakes.

A handshake is an empty frame and a request for one rank's metadata. A question is the same request, with
the lease in place of the empty frame. So a stock server, which ignores that frame, takes it for a handshake.
A patched one sends the frame back with its answer, from the listener's thread and without waiting for a step.
"""

import contextlib
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TYPE_CHECKING

from kv_patches.connectors.nixl.protocols import RankKey
from kv_patches.runtime import Forwarder, logger

if TYPE_CHECKING:
    import zmq

_HELD, _NOT_HELD = b"held", b"not held"
_IDLE_SECONDS = 60

Address = tuple[str, int]


class ListenerSocket(Forwarder):
    """Stands in for the listener's socket, which gets only the handshakes that it survives."""

    def __init__(
        self, socket: "zmq.Socket[bytes]", ranks: Container[RankKey], is_held: Callable[[bytes], bool]
    ) -> None:
        super().__init__(socket)
        self._socket, self._ranks, self._is_held = socket, ranks, is_held

    def recv_multipart(self) -> Sequence[bytes]:
        while True:
            sender, *frames = message = self._socket.recv_multipart()
            if len(frames) == 2 and frames[0]:
                is_held = self._is_held(frames[0].partition(b" ")[2])
                self._socket.send_multipart([sender, frames[0], _HELD if is_held else _NOT_HELD])
            elif len(frames) == 2 and self._is_for_a_rank(frames[1]):
                return message
            else:
                logger.warning("kv-patches: refused a NIXL handshake that names no rank of this server")
                self._socket.send_multipart([sender, b"", b""])

    def _is_for_a_rank(self, request: bytes) -> bool:
        import msgspec

        try:
            _, *rank = msgspec.msgpack.decode(request)
            return (rank[0] if len(rank) == 1 else tuple(rank)) in self._ranks
        except (msgspec.DecodeError, TypeError, ValueError):
            return False


class Questions:
    """No call waits. A question may get lost with its connection, so the caller repeats it."""

    def __init__(self) -> None:
        self._sockets: dict[Address, zmq.Socket[bytes]] = {}
        self._last_asked: dict[Address, float] = {}

    def ask(self, address: Address, rank: RankKey, number: int, lease_id: str) -> None:
        """`rank` is any that the server has."""
        import msgspec
        import zmq

        handshake = msgspec.msgpack.encode((b"get_meta_msg", *((rank,) if isinstance(rank, int) else rank)))
        socket = self._sockets[address] if address in self._sockets else self._connect(address)
        self._last_asked[address] = time.monotonic()
        with contextlib.suppress(zmq.Again):
            socket.send_multipart([f"{number} {lease_id}".encode(), handshake], zmq.NOBLOCK)

    def answers(self, address: Address) -> Iterator[tuple[int, bool]]:
        """Each question's number, and whether its lease was held."""
        import zmq

        with contextlib.suppress(zmq.Again):
            while address in self._sockets:
                question, *answer = self._sockets[address].recv_multipart(zmq.NOBLOCK)
                if question:
                    yield int(question.partition(b" ")[0]), answer == [_HELD]

    def close(self, idle_for: float = -1) -> None:
        for address, asked in list(self._last_asked.items()):
            if time.monotonic() - asked > idle_for:
                del self._last_asked[address]
                self._sockets.pop(address).close()

    def _connect(self, address: Address) -> "zmq.Socket[bytes]":
        import zmq
        from vllm.utils.network_utils import is_valid_ipv6_address, make_zmq_path

        self.close(_IDLE_SECONDS)
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.IPV6, is_valid_ipv6_address(address[0]))
        socket.connect(make_zmq_path("tcp", *address))
        self._sockets[address] = socket
        return socket
