"""The shared-memory segments that one sender has put and nobody has read yet.

- A segment is known by its inode, not by its name: once it is read, anyone may put the name again.
- A segment and its lock file are removed together, under the lock.
- Once a segment is read, its lock file is the receiver's to remove. A stock 0.18 receiver that finds
  it gone at the wrong moment raises, and loses the payload.
- The table forgets a segment soon after another process reads it, whether or not more are put.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker

from kv_patches.omni.connectors import releases
from kv_patches.omni.connectors.protocols import SharedMemoryConnector

SWEEP_EVERY_S = 0.5
LOCK_WAIT_S = 1.0
_SWEPT_PER_PUT = 4


def segment_path(key: str) -> str:
    return f"/dev/shm/{key}"


def lock_path(key: str) -> str:
    return f"/dev/shm/shm_{key}_lockfile.lock"


def inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except (OSError, ValueError):
        return None


def unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


@contextlib.contextmanager
def locked(path: str, wait_s: float = 0.0) -> Iterator[bool]:
    """Whether the lock was taken. It is not if its file is missing, or a peer keeps it for `wait_s`."""
    try:
        descriptor = os.open(path, os.O_RDWR)
    except FileNotFoundError:
        descriptor = None
    if descriptor is None:
        yield False
        return
    try:
        deadline = time.monotonic() + wait_s
        while not (taken := _try_lock(descriptor)) and time.monotonic() < deadline:
            time.sleep(0.001)
        # Its last holder may have removed it.
        yield taken and os.fstat(descriptor).st_ino == inode(path)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@dataclass(frozen=True)
class Segment:
    key: str
    owner: str
    inode: int | None

    @property
    def unread(self) -> bool:
        return self.inode is not None and inode(segment_path(self.key)) == self.inode


class Segments:
    def __init__(self, connector: SharedMemoryConnector) -> None:
        # The engine's own list would grow for ever, so a key leaves it with its segment.
        self._unlist = releases.unlister(connector)
        # Reentrant, because the garbage collector may close the connector at any point.
        self._lock = threading.RLock()
        self._table: OrderedDict[str, Segment] = OrderedDict()
        self._sweeper: threading.Thread | None = None

    def add(self, segment: Segment) -> None:
        with self._lock:
            self._table.pop(segment.key, None)
            self.sweep(_SWEPT_PER_PUT)
            self._table[segment.key] = segment
            if self._sweeper is None or not self._sweeper.is_alive():
                self._sweeper = threading.Thread(target=self._sweep_on, name="kv-patches-shm", daemon=True)
                self._sweeper.start()

    def remove(self, chosen: Callable[[Segment], bool]) -> int:
        """Returns how many of the chosen segments were unread."""
        with self._lock:
            segments = [segment for segment in self._table.values() if chosen(segment)]
            return sum(self._remove(segment) for segment in segments)

    def sweep(self, most: int) -> None:
        """Looks at the `most` segments that were looked at longest ago."""
        for _ in range(min(most, len(self._table))):
            with self._lock:
                if not self._table:
                    return
                segment = next(iter(self._table.values()))
                self._table.move_to_end(segment.key)
                if not segment.unread:
                    self._forget_if_unlocked(segment)

    def _sweep_on(self) -> None:
        while True:
            time.sleep(SWEEP_EVERY_S)
            self.sweep(len(self._table))
            with self._lock:
                if not self._table:
                    self._sweeper = None
                    return

    def _remove(self, segment: Segment) -> bool:
        key = segment.key
        with locked(lock_path(key), LOCK_WAIT_S) as taken:
            if unread := segment.unread:
                unlink(segment_path(key))
            # A stock 0.18 receiver leaves the lock file of an empty payload behind.
            if unread or (taken and not inode(segment_path(key))):
                unlink(lock_path(key))
            self._forget(segment)
        return unread

    def _forget_if_unlocked(self, segment: Segment) -> None:
        """A receiver that holds the lock is still taking the name off the tracker, which it may share."""
        with locked(lock_path(segment.key)) as taken:
            if taken or not inode(lock_path(segment.key)):
                self._forget(segment)

    def _forget(self, segment: Segment) -> None:
        _untrack(segment.key)
        del self._table[segment.key]
        self._unlist(segment.key)


def _untrack(key: str) -> None:
    """Python's resource tracker lists each segment made here for ever, and removes that name at exit."""
    # A receiver that shares the tracker has taken the name off already, and twice is an error.
    resource_tracker.register(f"/{key}", "shared_memory")
    resource_tracker.unregister(f"/{key}", "shared_memory")
