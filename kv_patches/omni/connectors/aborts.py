"""The requests that were aborted, and the senders in this process that may hold their payloads.

- Aborting a request discards what it has put.
- A put that ends after the abort is discarded too: engines put from other threads and in later steps.
- An id that is admitted again is a new request, and keeps its payloads.
- The last REMEMBERED ids are kept. Every process of a stage sees them in the same order, so all
  remember the same ones.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from kv_patches.runtime import Intervention, logger

REMEMBERED = 4096
DISCARDED = Intervention(
    "omni_aborted_payloads",
    "Unread payloads discarded because their request was aborted or had been answered",
)

Discard = Callable[[Any, str], int]
"""Removes a request's payloads from a connector, and returns how many there were."""


class Aborts:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ids: dict[str, None] = {}
        self._senders: weakref.WeakKeyDictionary[object, Discard] = weakref.WeakKeyDictionary()

    def __contains__(self, request_id: object) -> bool:
        return request_id in self._ids

    def note_put(self, connector: object, discard: Discard, request_id: str) -> None:
        """Call it after the put."""
        with self._lock:
            self._senders[connector] = discard
        if request_id in self._ids:
            self.discard(request_id, connector)

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            with self._lock:
                self._ids[request_id] = None
                if len(self._ids) > REMEMBERED:
                    del self._ids[next(iter(self._ids))]
            self.discard(request_id)

    def admit(self, request_ids: Iterable[str]) -> None:
        with self._lock:
            for request_id in request_ids:
                self._ids.pop(request_id, None)

    def discard(self, request_id: str, only: object = None) -> None:
        """Removes what the request has put so far, from one connector or from all."""
        with self._lock:
            senders = list(self._senders.items())
        for connector, discard in senders:
            try:
                count = discard(connector, request_id) if only is None or only is connector else 0
                for _ in range(count):
                    DISCARDED.record("%r", request_id)
            except Exception:
                # It runs inside a put or a worker's call, and neither may fail for a leak.
                logger.exception("kv-patches: the payloads of aborted %r stay", request_id)


ABORTS = Aborts()
