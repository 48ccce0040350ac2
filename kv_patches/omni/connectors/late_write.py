"""A buffer whose pull failed is not reused while its sender may still write to it.

Symptom: after a timeout, some other request gets the timed-out request's bytes.
Cause: the sender writes into the receiver's pool, and nothing can call that off. The receiver frees
the buffer as soon as it stops waiting.
Rule: `get` still fails on time, but the buffer is held until the write is known to be over (see
`failed_pulls`).
"""

import functools
from collections.abc import Callable
from types import ModuleType

from kv_patches.omni.connectors import blocks_in_use
from kv_patches.omni.connectors.engine_names import TE, TRANSFER_ENGINE, Metadata, TransferEngineConnector
from kv_patches.runtime import OMNI, Hook, Intervention, Patch, Side, members, own_class, state_of, wrap

HELD = Intervention("omni_held_buffers", "Buffers of failed pulls held because their sender may still write")


def _apply(module: ModuleType) -> None:
    from kv_patches.omni.connectors.connections import RequestSocket
    from kv_patches.omni.connectors.failed_pulls import FailedPulls
    from kv_patches.omni.connectors.write_paths import ReceivingEngine

    failed_pulls = functools.partial(FailedPulls, module, HELD)

    def get_req_socket(
        inner: Callable[[], RequestSocket], connector: TransferEngineConnector
    ) -> RequestSocket:
        socket = inner()
        socket.pull = state_of(connector, failed_pulls).pull
        return socket

    def init(inner: Callable[[Metadata], None], connector: TransferEngineConnector, config: Metadata) -> None:
        # A sender's engine stays, since its own writes go through it.
        if module.TransferEngine is None or str(config.get("role")).lower() != "receiver":
            return inner(config)
        with wrap(module, "TransferEngine", lambda make: ReceivingEngine(make)):
            return inner(config)

    wrap(own_class(module, TE), "__init__", init)
    wrap(own_class(module, TE), "_get_req_socket", get_req_socket)


PATCH = Patch(
    name="omni.late-write",
    symptom="After a pull times out, its sender's late write lands in another request's buffer",
    upstream=(),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={},
    hooks=(
        Hook(
            TRANSFER_ENGINE,
            _apply,
            seams=(
                *blocks_in_use.SEAMS,
                f"{TE}._get_req_socket(zmq_addr, timeout_ms)",
                *members(TE, "__init__(config)", "pool", "engine", "rpc_port", "_closed"),
                *members(TE, "host", "protocol", "device_name", "pool_size"),
                "TransferEngine",
                "MooncakeAgentMetadata.remote_port",
                "MooncakeAgentMetadata.request_id",
                "MooncakeAgentMetadata.dst_addrs",
                "QueryRequest.request_id",
                "QUERY_INFO",
                "INFO_NOT_FOUND",
                "TRANS_DONE",
                "TRANS_ERROR",
            ),
        ),
    ),
    messages=("RDMA Get timed out: Resource temporarily unavailable", "RDMA Get error: Resource temporarily"),
    needs=("omni.blocked-receiver",),
    connector=TE,
    cause="A pull timed out, and the receiver freed a buffer that the sender may still write to",
    side=Side.RECEIVER,
)
