"""A receiver waits only for a sender that may still answer, and can always be closed.

Symptom: `close()` never returns; or one dead sender slows the pulls from all the others.
Cause: each thread that calls `get` keeps a socket to each sender, and ending the ZMQ context waits
for sockets that only those threads can close. Those sockets also hide a refused or lost connection,
so every poll of a dead sender takes the whole timeout on the engine's one receiving thread.
Rule: the connector owns the connections, and a thread has one only until its reply (see `connections`).
"""

from kv_patches.omni.connectors import releases
from kv_patches.omni.connectors.declaration import TE, declare
from kv_patches.omni.connectors.protocols import TransferEngineConnector
from kv_patches.runtime import Inner, Message, Side, state_of


def lend_socket(inner: Inner[object], connector: TransferEngineConnector, zmq_addr: str) -> object:
    from kv_patches.omni.connectors.connections import RequestSocket, SenderConnections

    # The engine finds the socket in its cache, and sets its own timeout on it.
    connector._req_local.cache = {zmq_addr: RequestSocket(state_of(connector, SenderConnections), zmq_addr)}
    try:
        return inner(zmq_addr)
    finally:
        connector._req_local.cache = None


def close(inner: Inner[None], connector: TransferEngineConnector) -> None:
    from kv_patches.omni.connectors.connections import SenderConnections

    if releases.has_started(connector):
        state_of(connector, SenderConnections).close()
        if connector._bind_error:
            # The traceback holds the listener's socket, which ending the context would wait for.
            connector._bind_error.__traceback__ = None
    inner()


PATCH = declare(
    name="omni.blocked-receiver",
    symptom="A receiver hangs in close(), and one dead sender delays the pulls from all the others",
    messages=(
        Message(
            "Closing MooncakeTransferEngineConnector...", unless="MooncakeTransferEngineConnector closed"
        ),
    ),
    connector=TE,
    cause="close() waits for sockets that only the receiver's other threads can close",
    side=Side.RECEIVER,
)
