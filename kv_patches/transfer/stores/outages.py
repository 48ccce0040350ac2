"""Keeps a worker from asking a store whose master has gone.

Mooncake's client then takes over four seconds to fail each call. Saves run one at a time, and a step or a
finished request waits for them, so the server would answer about one request in that time.

Rule: after a lookup that is slow and fails for every key, lookups and puts fail at once for half a minute.
"""

import math
import time
from collections.abc import Sequence

from kv_patches.runtime import Inner, Intervention, logger
from kv_patches.transfer.stores.lookups import PAUSE_SECONDS

OUTAGES = Intervention("store_outages", "Times that a worker left a store alone, since it did not answer")
SLOW_SECONDS = 1.0
RPC_FAILED = -900
"""Mooncake's code."""


class StoreOutages:
    """Notices that the store behind one client does not answer. Any of a worker's threads may call it."""

    FAILED_PUT: object = RPC_FAILED
    """What a put gives for a key that it has not stored."""

    def __init__(self, client: object, worker: object) -> None:
        self._paused_until = -math.inf

    def look_up(self, look_up: Inner[Sequence[int]], keys: list[str]) -> Sequence[int]:
        if (start := time.monotonic()) < self._paused_until:
            return [RPC_FAILED] * len(keys)
        states, end = look_up(keys), time.monotonic()
        if end - start >= SLOW_SECONDS and max(states, default=0) < 0:
            self._paused_until = end + PAUSE_SECONDS
            OUTAGES.record("the store failed a lookup with %d", states[0])
            logger.warning(
                "kv-patches: the KV store is unreachable, and is left alone for %g s", PAUSE_SECONDS
            )
        return states

    def put(self, put: Inner[object], keys: list[str]) -> object:
        return [self.FAILED_PUT] * len(keys) if time.monotonic() < self._paused_until else put(keys)
