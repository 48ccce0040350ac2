"""A buffer whose pull failed is not reused while its sender may still write to it.

Symptom: after a timeout, some other request gets the timed-out request's bytes.
Cause: the sender writes into the receiver's pool, and nothing can call that off. The receiver frees
the buffer as soon as it stops waiting.
Rule: `get` still fails on time, but the buffer is held until the write is known to be over (see
`pulls`).
"""

from collections import Counter
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.omni.connectors import blocked_receiver, holds
from kv_patches.omni.connectors.places import TE, TRANSFER_ENGINE, attached
from kv_patches.runtime import OMNI, Hook, Intervention, Patch, own_class

HELD = Intervention("omni_held_buffers", "Buffers of failed pulls held because their sender may still write")


def _apply(module: ModuleType) -> None:
    from kv_patches.omni.connectors.pulls import Pool, Pulls

    def get_req_socket(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> Any:
        exchange = wrapped(*args, **kwargs)
        pool = Pool(connector.pool, connector.base_ptr, holds.holds_of(connector.allocator))
        unsettled: Counter[str] = attached(connector, "_kv_patches_unsettled", Counter)
        exchange.pull = Pulls(module, blocked_receiver.lines_of(connector), pool, unsettled, HELD).ask
        return exchange

    holds.install(module)
    blocked_receiver.install(module)
    wrapt.wrap_function_wrapper(own_class(module, TE), "_get_req_socket", get_req_socket)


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
                *holds.SEAMS,
                *blocked_receiver.SEAMS,
                f"{TE}.pool",
                "MooncakeAgentMetadata.request_id",
                "MooncakeAgentMetadata.dst_addrs",
                "QueryRequest.request_id",
                "INFO_NOT_FOUND",
                "TRANS_DONE",
                "TRANS_ERROR",
            ),
        ),
    ),
    messages=("RDMA Get timed out: Resource temporarily unavailable", "RDMA Get error: Resource temporarily"),
)
