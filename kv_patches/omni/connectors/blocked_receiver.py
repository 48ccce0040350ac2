"""A receiver waits only for a sender that may still answer, and can always be closed.

Symptom: `close()` never returns; or one dead sender slows the pulls from all the others.
Cause: each thread that calls `get` keeps a socket to each sender, and ending the ZMQ context waits
for sockets that only those threads can close. Those sockets also hide a refused or lost connection,
so every poll of a dead sender takes the whole timeout on the engine's one receiving thread.
Rule: the connector owns the connections, and lends one for each exchange (see `lines`).
"""

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wrapt

from kv_patches.omni.connectors.places import TE, TRANSFER_ENGINE, attached
from kv_patches.runtime import OMNI, Hook, Patch, own_class, with_arguments

if TYPE_CHECKING:
    from kv_patches.omni.connectors.lines import Lines

SEAMS = (
    f"{TE}._get_req_socket(zmq_addr, timeout_ms)",
    f"{TE}.close()",
    f"{TE}._req_local",
    f"{TE}._bind_error",
    f"{TE}.zmq_ctx",
    "QUERY_INFO",
)


def lines_of(connector: Any) -> "Lines":
    def make() -> "Lines":
        from kv_patches.omni.connectors.lines import Lines

        return Lines(connector.zmq_ctx)

    return attached(connector, "_kv_patches_lines", make)


def _close(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> None:
    # A connector whose start failed is closed too, when it is collected.
    if hasattr(connector, "zmq_ctx"):
        lines_of(connector).close()
        if connector._bind_error:
            # The traceback holds the listener's socket, which ending the context would wait for.
            connector._bind_error.__traceback__ = None
    wrapped(*args, **kwargs)


@functools.cache
def install(module: ModuleType) -> None:
    """`omni.late-write` calls it too, and it acts once."""
    from kv_patches.omni.connectors.lines import Exchange

    @with_arguments
    def get_req_socket(wrapped: Any, connector: Any, zmq_addr: Any, *args: Any, **kwargs: Any) -> Any:
        # The engine finds the exchange in its cache, and sets its own timeout on it.
        connector._req_local.cache = {zmq_addr: Exchange(lines_of(connector), zmq_addr, module.QUERY_INFO)}
        exchange = wrapped(zmq_addr, *args, **kwargs)
        connector._req_local.cache = None
        return exchange

    connector = own_class(module, TE)
    wrapt.wrap_function_wrapper(connector, "_get_req_socket", get_req_socket)
    wrapt.wrap_function_wrapper(connector, "close", _close)


PATCH = Patch(
    name="omni.blocked-receiver",
    symptom="A receiver hangs in close(), and one dead sender delays the pulls from all the others",
    upstream=(),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={},
    hooks=(Hook(TRANSFER_ENGINE, install, SEAMS),),
    messages=("Closing MooncakeTransferEngineConnector...",),
)
