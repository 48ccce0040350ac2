"""A sender sleeps while its write over TCP is under way.

Symptom: a sender keeps a core busy for each write, for 30 s if the receiver has stalled, and pulls get
slower as senders are added.
Cause: Mooncake's blocking write polls for its result without a pause. Over TCP the processor moves the
bytes too, so the wait takes the core that the write needs.
Rule: the write is submitted, and the core is given away between looks at it. It has the same result and
the same time limit. Other protocols keep the blocking write, which tries each network card in turn.
So does a write of several regions, since `transfer_check_status` reports on a batch's first region alone.
"""

import ctypes
import os
import re
import time
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.omni.connectors.places import TE, TRANSFER_ENGINE
from kv_patches.runtime import OMNI, Hook, Patch, logger, mentions, own_class

YIELD_FOR_S = 0.001
"""A small write ends within this, and even the shortest sleep would be a large part of it."""
SLEEP_SHARE = 0.05
"""Of the time waited so far. So a result is seen at most this much later."""
LONGEST_SLEEP_S = 0.05

_CALLS = {"batch_transfer_async_write", "transfer_check_status", "get_batch_transfer_status"}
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
    def batch_transfer_sync_write(self, peer: str, sources: Any, targets: Any, lengths: Any) -> int:
        engine, start = self.__wrapped__, time.monotonic()
        if len(lengths) != 1:
            return engine.batch_transfer_sync_write(peer, sources, targets, lengths)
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
                time.sleep(min(waited * SLEEP_SHARE, LONGEST_SLEEP_S))
        return 0 if status == _DONE else -1


def _init(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    if connector.protocol != "tcp" or not connector.can_put:
        return
    # A subclass or a proxy is someone's own write, which must not be gone around.
    if vars(type(connector.engine)).keys() >= _CALLS:
        connector.engine = _SleepingEngine(connector.engine)
    else:
        logger.warning(
            "kv-patches: %r defines no asynchronous write, so this sender spins", type(connector.engine)
        )


def _apply(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(own_class(module, TE), "__init__", _init)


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
    hooks=(Hook(TRANSFER_ENGINE, _apply, (f"{TE}.engine", f"{TE}.protocol", f"{TE}.can_put")),),
    messages=("Sync batch data transfer timeout after",),
)
