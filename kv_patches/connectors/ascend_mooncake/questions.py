"""Asks or tells a peer something on the socket that serves its handshake.

Each question is a request for the handshake with more fields, so a stock peer answers with the handshake.
"""

import functools
import math
import time
from typing import Any

from kv_patches.runtime import logger

HANDSHAKE = b"get_meta_msg"
ANSWER_S = 10.0
PROMPT_S = 1.0
"""The wait for an answer that a read can do without, and for any on a connection that has been idle."""
_LINGER_MS = 3000


class AskedPeer:
    """One thread at a time asks it."""

    def __init__(self, host: str, port: int) -> None:
        self._address = host, port
        self._socket: Any = None
        self.heard_at = -math.inf

    def ask(self, seconds: float, *question: object) -> Any:
        """Returns a patched peer's list or a stock peer's handshake. Raises `ConnectionError` at silence.

        A NAT or a firewall may have forgotten the old connection, so a new one asks beside it.
        """
        import msgspec
        import zmq
        from vllm.utils.network_utils import make_zmq_path, make_zmq_socket

        asked = []
        try:
            path = make_zmq_path("tcp", *self._address)
            for wait in (PROMPT_S, seconds) if self._socket else (seconds,):
                socket, self._socket = self._socket, None
                asked.append(
                    socket or make_zmq_socket(zmq.Context.instance(), path, zmq.REQ, False, linger=0)
                )
                asked[-1].send(msgspec.msgpack.encode((HANDSHAKE, *question)))
                for answered in zmq.select(asked, [], [], wait)[0]:
                    asked.remove(answered)
                    self._socket, self.heard_at = answered, time.monotonic()
                    return msgspec.msgpack.decode(answered.recv())
        except (zmq.ZMQError, ValueError, msgspec.MsgspecError) as error:
            raise ConnectionError(f"kv-patches: cannot ask {self._address[0]!r}: {error}") from error
        finally:
            for socket in asked:
                socket.close()
        raise ConnectionError(f"kv-patches: {path} has not answered in {seconds:.0f} s")


@functools.cache
def _lingering_context() -> Any:
    """Messages to peers that are gone linger, and must not use up the sockets of the shared context."""
    import zmq

    return zmq.Context()


def tell(host: str, port: int, *message: object) -> None:
    """Sends a message without waiting. Each has a new connection, since a NAT may forget an idle one."""
    import msgspec
    import zmq
    from vllm.utils.network_utils import make_zmq_path, make_zmq_socket

    try:
        path = make_zmq_path("tcp", host, port)
        with make_zmq_socket(_lingering_context(), path, zmq.REQ, bind=False, linger=_LINGER_MS) as socket:
            socket.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)
    except (zmq.ZMQError, ValueError, msgspec.MsgspecError) as error:
        logger.debug("kv-patches: could not send a message to %r, port %d: %s", host, port, error)
