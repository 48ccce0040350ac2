"""Keeps a worker from asking a store whose master has gone.

Mooncake's client then takes over four seconds to fail each call. Saves run one at a time, and a step or a
finished request waits for them, so the server would answer about one request in that time.

Rule: after a lookup that is slow and fails for every key, lookups and puts fail at once for half a minute.
"""

import math
import time
from collections.abc import Callable, Sequence

from kv_patches.runtime import Intervention, logger, wrap
from kv_patches.transfer.stores.lookups import PAUSE_SECONDS

OUTAGES = Intervention("store_outages", "Times that a worker left a store alone, since it did not answer")
SLOW_SECONDS = 1.0
RPC_FAILED = -900
"""Mooncake's code."""


class StoreOutages:
    """Any of a worker's threads may call the two methods of `client`."""

    def __init__(self, client: object, look_up: str, put: str, failed_put: object) -> None:
        """`failed_put` is what `put` gives for a key that it has not stored."""
        self._paused_until, self._failed_put = -math.inf, failed_put
        wrap(client, look_up, self._look_up)
        wrap(client, put, self._put)

    def _look_up(self, look_up: Callable[[list[str]], Sequence[int]], keys: list[str]) -> Sequence[int]:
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

    def _put(self, put: Callable[[list[str]], object], keys: list[str]) -> object:
        return [self._failed_put] * len(keys) if time.monotonic() < self._paused_until else put(keys)
