"""A receiver waits only for a sender that may still answer, and can always be closed.

Symptom: `close()` never returns; or one dead sender slows the pulls from all the others.
Cause: each thread that calls `get` keeps a socket to each sender, and ending the ZMQ context waits
for sockets that only those threads can close. Those sockets also hide a refused or lost connection,
so every poll of a dead sender takes the whole timeout on the engine's one receiving thread.
Rule: the connector owns the connections, and a thread has one only until its reply (see `connections`).
"""

from collections.abc import Callable
from types import ModuleType

from kv_patches.omni.connectors.engine_names import TE, TRANSFER_ENGINE, TransferEngineConnector
from kv_patches.runtime import OMNI, Hook, Message, Patch, Side, members, own_class, state_of, wrap

_SEAMS = (
    *members(TE, "_get_req_socket(zmq_addr, timeout_ms)", "close()", "_req_local", "_bind_error", "zmq_ctx"),
    "QUERY_INFO",
)


def _apply(module: ModuleType) -> None:
    from kv_patches.omni.connectors.connections import RequestSocket, SenderConnections

    def get_req_socket(
        inner: Callable[[str], object], connector: TransferEngineConnector, zmq_addr: str
    ) -> object:
        # The engine finds the socket in its cache, and sets its own timeout on it.
        socket = RequestSocket(state_of(connector, SenderConnections), zmq_addr, module.QUERY_INFO)
        connector._req_local.cache = {zmq_addr: socket}
        try:
            return inner(zmq_addr)
        finally:
            connector._req_local.cache = None

    def close(inner: Callable[[], None], connector: TransferEngineConnector) -> None:
        # A connector whose start failed is closed too, when it is collected.
        if hasattr(connector, "zmq_ctx"):
            state_of(connector, SenderConnections).close()
            if connector._bind_error:
                # The traceback holds the listener's socket, which ending the context would wait for.
                connector._bind_error.__traceback__ = None
        inner()

    wrap(own_class(module, TE), "_get_req_socket", get_req_socket)
    wrap(own_class(module, TE), "close", close)


PATCH = Patch(
    name="omni.blocked-receiver",
    symptom="A receiver hangs in close(), and one dead sender delays the pulls from all the others",
    upstream=(),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={},
    hooks=(Hook(TRANSFER_ENGINE, _apply, _SEAMS),),
    messages=(
        Message(
            "Closing MooncakeTransferEngineConnector...", unless="MooncakeTransferEngineConnector closed"
        ),
    ),
    connector=TE,
    cause="close() waits for sockets that only the receiver's other threads can close",
    side=Side.RECEIVER,
)
