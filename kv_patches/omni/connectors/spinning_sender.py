"""A sender sleeps while its write over TCP is under way.

Symptom: a sender keeps a core busy for each write, for 30 s if the receiver has stalled, and pulls get
slower as senders are added.
Cause: Mooncake's blocking write polls for its result without a pause. Over TCP the processor moves the
bytes too, so the wait takes the core that the write needs.
Rule: the write is submitted, and the core is given away between looks at it. It has the same result and
the same time limit. A write of several regions keeps the blocking call, since `transfer_check_status`
reports on a batch's first region alone.

Only the blocking write retries on each RDMA card, so the patch acts only where the transport is certainly
TCP. `protocol: tcp` does not settle that: Mooncake chooses by the cards that it finds and by how it was
built (RDMA, NVLink, Ascend), unless MC_FORCE_TCP is set.
"""

import ctypes
import os
import re
import time
from typing import Any

import wrapt

from kv_patches.omni.connectors.declaration import TE, TRANSFER_ENGINE, declare
from kv_patches.omni.connectors.protocols import TransferEngineConnector
from kv_patches.runtime import Message, Side, defines, logger, mentions

YIELD_FOR_S = 0.001
"""A small write ends within this, and even the shortest sleep would be a large part of it."""
SLEEP_FRACTION = 0.05
"""Each sleep is this part of the time waited so far, so a result is seen at most that much later."""
LONGEST_SLEEP_S = 0.05

_CALLS = {"batch_transfer_async_write", "transfer_check_status", "get_batch_transfer_status"}
# In some builds these come before MC_FORCE_TCP.
_OTHER_TRANSPORTS = {"MC_FORCE_HCA", "MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK", "MC_USE_TENT", "MC_USE_TEV1"}
# Mooncake's builds differ in which of the two they return.
_NOT_SUBMITTED = (0, 2**64 - 1)
_UNDER_WAY, _DONE = 0, 1
# Older Pythons hold the GIL through `os.sched_yield`.
_LIBC = ctypes.CDLL(None)


def time_limit_s(size: int) -> float:
    """Mooncake's own, which reads the variable's leading digits."""
    digits = re.match(r"\s*\+?(\d*)", os.environ.get("MC_TRANSFER_TIMEOUT", "30"), re.ASCII)
    return max(5, int((digits and digits[1]) or 0)) + size / 1e9


class _SleepingEngine(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def batch_transfer_sync_write(self, *write: Any, **named: object) -> int:
        """`write` is the peer, and the regions' sources, targets and lengths."""
        engine, start = self.__wrapped__, time.monotonic()
        is_plain = len(write) == 4 and len(write[3]) == 1 and not named
        # The blocking write logs why one was not submitted, and forgets a peer that has gone.
        if not is_plain or (batch := engine.batch_transfer_async_write(*write)) in _NOT_SUBMITTED:
            return engine.batch_transfer_sync_write(*write, **named)
        limit = time_limit_s(write[3][0])
        while (status := engine.transfer_check_status(batch)) == _UNDER_WAY:
            waited = time.monotonic() - start
            if waited > limit:
                return engine.get_batch_transfer_status([batch])
            if waited < YIELD_FOR_S:
                _LIBC.sched_yield()
            else:
                time.sleep(min(waited * SLEEP_FRACTION, LONGEST_SLEEP_S))
        return 0 if status == _DONE else -1


def sleep_in_writes(connector: TransferEngineConnector) -> None:
    if connector.protocol != "tcp" or not connector.can_put:
        return
    # Mooncake asks only whether a variable is set, whatever its value.
    if "MC_FORCE_TCP" not in os.environ or os.environ.keys() & _OTHER_TRANSPORTS:
        logger.warning(
            "kv-patches: omni.spinning-sender stands aside, since Mooncake may choose another transport "
            "in spite of `protocol: tcp`. If TCP is meant, set MC_FORCE_TCP=1 and none of %s.",
            ", ".join(sorted(_OTHER_TRANSPORTS)),
        )
    # A subclass or a proxy is someone's own write, which must not be gone around.
    elif vars(type(connector.engine)).keys() >= _CALLS:
        connector.engine = _SleepingEngine(connector.engine)
    else:
        logger.warning(
            "kv-patches: %r defines no asynchronous write, so this sender spins", type(connector.engine)
        )


PATCH = declare(
    name="omni.spinning-sender",
    symptom="A sender over TCP keeps a core busy for each write, and pulls slow down as senders are added",
    not_needed={
        "the sender submits its writes": mentions(f"{TRANSFER_ENGINE}:{TE}", "batch_transfer_async_write")
    },
    messages=(Message("Sync batch data transfer timeout after", is_common=True),),
    unsupported={
        "the sender does not call Mooncake's batch_transfer_sync_write": defines(f"{TRANSFER_ENGINE}:{TE}")
        & ~mentions(f"{TRANSFER_ENGINE}:{TE}", "batch_transfer_sync_write")
    },
    connector=TE,
    cause="A write stalled, and Mooncake's blocking call kept a core busy until its time limit",
    side=Side.SENDER,
)
