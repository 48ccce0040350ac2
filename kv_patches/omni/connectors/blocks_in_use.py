"""Keeps a block of a connector's pool from being reused while a transfer may still touch it.

- A block that its owner frees during a transfer stays allocated, and is freed when the last one ends.
- Any other block is freed at once.
"""

import functools
import threading
from collections.abc import Callable

from kv_patches.runtime import Inner


class BlocksInUse:
    def __init__(self, _allocator: object, _connector: object) -> None:
        # Reentrant, because the garbage collector may free a buffer at any point.
        self._lock = threading.RLock()
        self._transfers: dict[int, int] = {}
        self._deferred: dict[int, Callable[[], None]] = {}

    def begin(self, offset: int) -> None:
        with self._lock:
            self._transfers[offset] = self._transfers.get(offset, 0) + 1

    def end(self, offset: int) -> None:
        with self._lock:
            self._transfers[offset] -= 1
            if self._transfers[offset]:
                return
            del self._transfers[offset]
            free = self._deferred.pop(offset, None)
        if free:
            free()

    def free(self, inner: Inner[None], offset: int) -> None:
        with self._lock:
            if offset in self._transfers:
                self._deferred[offset] = functools.partial(inner, offset)
                return
        inner(offset)
