"""Keeps a block of a connector's pool from being reused while a transfer may still touch it.

- A held block that its owner frees stays allocated, and is freed when its last hold ends.
- A block that nobody holds is freed at once.
"""

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.omni.connectors.places import TE, attached
from kv_patches.runtime import own_class, with_arguments

SEAMS = ("BufferAllocator.free(offset, size)", f"{TE}.allocator", f"{TE}.base_ptr")


class Holds:
    def __init__(self) -> None:
        # Reentrant, because the garbage collector may free a buffer at any point.
        self._lock = threading.RLock()
        self._holds: dict[int, int] = {}
        self._deferred: dict[int, Callable[[], None]] = {}

    def __len__(self) -> int:
        return len(self._holds)

    def begin(self, offset: int) -> None:
        with self._lock:
            self._holds[offset] = self._holds.get(offset, 0) + 1

    def end(self, offset: int) -> None:
        with self._lock:
            self._holds[offset] -= 1
            if self._holds[offset]:
                return
            del self._holds[offset]
            free = self._deferred.pop(offset, None)
        if free:
            free()

    def free(self, offset: int, free: Callable[[], None]) -> None:
        with self._lock:
            if offset in self._holds:
                self._deferred[offset] = free
                return
        free()


def holds_of(allocator: Any) -> Holds:
    return attached(allocator, "_kv_patches_holds", Holds)


@with_arguments
def _free(wrapped: Any, allocator: Any, offset: Any, *args: Any, **kwargs: Any) -> None:
    holds_of(allocator).free(offset, functools.partial(wrapped, offset, *args, **kwargs))


@functools.cache
def install(module: ModuleType) -> None:
    """Each patch that holds blocks calls it, and it acts once."""
    wrapt.wrap_function_wrapper(own_class(module, "BufferAllocator"), "free", _free)
