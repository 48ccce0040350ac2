"""Keeps the receiving thread's done signals from costing it memory or one of its workers."""

import threading
import weakref
from typing import Any

from kv_patches.runtime import Inner

_LINGER_MS = 60_000


def release_unread_ports(
    release: Inner[None], thread: object, request_id: str, remote_host: str, remote_port_send_num: Any
) -> None:
    """A plan leaves no port unvisited, and stock would keep a note of the request for ever."""
    if not all(isinstance(port, dict) and port["num"] for port in (remote_port_send_num or {}).values()):
        release(request_id, remote_host, remote_port_send_num)


def linger_in_the_background(get_socket: Inner[Any], thread: object) -> object:
    """The end of a socket's context waits until its last message is taken, in one of the thread's 32 workers.

    That is for ever if nobody listens. A prefill server that is merely slow must still get its done signal.
    """
    socket = get_socket()
    if socket.linger != _LINGER_MS:
        socket.linger = _LINGER_MS
        end_context = threading.Thread(target=socket.context.term, daemon=True)
        weakref.finalize(socket, end_context.start).atexit = False
    return socket
