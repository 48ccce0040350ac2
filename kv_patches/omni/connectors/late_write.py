"""A buffer whose pull failed is not reused while its sender may still write to it.

Symptom: after a timeout, some other request gets the timed-out request's bytes.
Cause: the sender writes into the receiver's pool, and nothing can call that off. The receiver frees
the buffer as soon as it stops waiting.
Rule: `get` still fails on time, but the buffer is held until the write is known to be over (see
`failed_pulls`).
"""

import sys
from typing import Any

from kv_patches.omni.connectors.declaration import TE, TRANSFER_ENGINE, declare
from kv_patches.omni.connectors.protocols import Metadata, TransferEngineConnector
from kv_patches.omni.connectors.write_paths import ReceivingEngine
from kv_patches.runtime import Inner, Intervention, Side, state_of, wrap

HELD = Intervention("omni_held_buffers", "Buffers of failed pulls held because their sender may still write")


def hold_failed_pulls(inner: Inner[Any], connector: TransferEngineConnector) -> object:
    from kv_patches.omni.connectors.failed_pulls import FailedPulls

    socket = inner()
    socket.pull = state_of(connector, FailedPulls, HELD).pull
    return socket


def give_replaceable_engine(
    inner: Inner[None], _connector: TransferEngineConnector, config: Metadata
) -> None:
    module = sys.modules[TRANSFER_ENGINE]
    # A sender's engine stays, since its own writes go through it.
    if module.TransferEngine is None or str(config.get("role")).lower() != "receiver":
        return inner(config)
    with wrap(module, "TransferEngine", lambda make: ReceivingEngine(make)):
        return inner(config)


PATCH = declare(
    name="omni.late-write",
    symptom="After a pull times out, its sender's late write lands in another request's buffer",
    messages=("RDMA Get timed out: Resource temporarily unavailable", "RDMA Get error: Resource temporarily"),
    needs=("omni.blocked-receiver",),
    connector=TE,
    cause="A pull timed out, and the receiver freed a buffer that the sender may still write to",
    side=Side.RECEIVER,
)
