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
from collections.abc import Callable
from types import ModuleType

import wrapt

from kv_patches.omni.connectors.engine_names import TE, TRANSFER_ENGINE, TransferEngineConnector
from kv_patches.runtime import (
    OMNI,
    Hook,
    Message,
    Patch,
    Side,
    defines,
    logger,
    members,
    mentions,
    own_class,
    wrap,
)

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
    def batch_transfer_sync_write(
        self,
        peer: str,
        sources: list[int],
        targets: list[int],
        lengths: list[int],
        *more: object,
        **named: object,
    ) -> int:
        engine, start = self.__wrapped__, time.monotonic()
        if len(lengths) != 1 or more or named:
            return engine.batch_transfer_sync_write(peer, sources, targets, lengths, *more, **named)
        batch = engine.batch_transfer_async_write(peer, sources, targets, lengths)
        if batch in _NOT_SUBMITTED:
            # The blocking write logs the reason, and forgets a peer that has gone.
            return engine.batch_transfer_sync_write(peer, sources, targets, lengths)
        limit = time_limit_s(lengths[0])
        while (status := engine.transfer_check_status(batch)) == _UNDER_WAY:
            waited = time.monotonic() - start
            if waited > limit:
                return engine.get_batch_transfer_status([batch])
            if waited < YIELD_FOR_S:
                _LIBC.sched_yield()
            else:
                time.sleep(min(waited * SLEEP_FRACTION, LONGEST_SLEEP_S))
        return 0 if status == _DONE else -1


def _init(inner: Callable[[], None], connector: TransferEngineConnector) -> None:
    inner()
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


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, TE), "__init__", _init)


PATCH = Patch(
    name="omni.spinning-sender",
    symptom="A sender over TCP keeps a core busy for each write, and pulls slow down as senders are added",
    upstream=(),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={
        "the sender submits its writes": mentions(f"{TRANSFER_ENGINE}:{TE}", "batch_transfer_async_write")
    },
    hooks=(Hook(TRANSFER_ENGINE, _apply, members(TE, "__init__(...)", "engine", "protocol", "can_put")),),
    messages=(Message("Sync batch data transfer timeout after", is_common=True),),
    unsupported={
        "the sender does not call Mooncake's batch_transfer_sync_write": defines(f"{TRANSFER_ENGINE}:{TE}")
        & ~mentions(f"{TRANSFER_ENGINE}:{TE}", "batch_transfer_sync_write")
    },
    connector=TE,
    cause="A write stalled, and Mooncake's blocking call kept a core busy until its time limit",
    side=Side.SENDER,
)
