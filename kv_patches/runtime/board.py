"""Where a server's processes keep their numbers, so that the one that serves /metrics can add them up.

The board is a file in shared memory that has no name, so no cleaner can remove it, and it goes when the
server's last process does. A fork inherits it. Any other process of the server opens it through /proc,
at a path that it finds in the environment.

Each process maps one row of it, and only writes the numbers there: counting is a store to memory. A
lock, which the kernel drops at exit, marks the row as taken. The next new process takes the row over
with its numbers, so a total never falls. No process ever waits for another.
"""

import contextlib
import fcntl
import functools
import hashlib
import itertools
import mmap
import multiprocessing
import os
import struct
import sys
import tempfile
import threading
from collections.abc import Collection

from kv_patches.runtime.log import announce, logger

VARIABLE = "KV_PATCHES_BOARD"
"""The board's name, and then its path in each process from the server's first down to this one."""

_FOLDERS = ("/dev/shm", None)  # None is TMPDIR.
_ROW_BYTES = max(32 << 10, mmap.ALLOCATIONGRANULARITY)
_CELL = struct.Struct("QQ")  # The key of a name, or 0 if the cell is free, and its number.
CAPACITY = 512
"""How many names a process can count. The rest of its row is the table that peers.py fills."""
_CELLS_BYTES = CAPACITY * _CELL.size


class Board:
    def __init__(self) -> None:
        self._name = ""
        self._paths: list[str] = []
        self._descriptor: int | None = None
        self._use_private_row()
        os.register_at_fork(after_in_child=self._after_fork)

    def open(self) -> None:
        # A server that another program starts inherits that program's environment, but not its board.
        inherited = os.environ.pop(VARIABLE, "").split()
        self._name, *paths = inherited if inherited and _is_child() else [""]
        try:
            self._descriptor = _open_first(self._name, paths)
            if self._descriptor is None:
                if paths:
                    announce(
                        "kv-patches: the server's /metrics cannot see this process, so only its log counts"
                    )
                self._name, self._descriptor = _create()
                paths = []
            self._take_row(self._descriptor, paths)
        except OSError as error:
            self._go_private(error)

    def add(self, name: str) -> None:
        with self._lock:
            if cell := self._cell_of(name):
                self._row[cell] += 1

    def set(self, name: str, number: int) -> None:
        with self._lock:
            if cell := self._cell_of(name):
                self._row[cell] = number

    def totals(self, names: Collection[str]) -> dict[str, int]:
        rows = self.rows(names)
        return {name: sum(row[name] for row in rows) for name in names}

    def rows(self, names: Collection[str]) -> list[dict[str, int]]:
        rows = (dict(_CELL.iter_unpack(row[:_CELLS_BYTES])) for row in self._read())
        return [{name: row.get(_key(name), 0) for name in names} for row in rows]

    def table(self) -> memoryview:
        """This process's, in words of 8 bytes."""
        return self._row[2 * CAPACITY :]

    def tables(self) -> list[bytes]:
        return [row[_CELLS_BYTES:] for row in self._read()]

    def _read(self) -> list[bytes]:
        if self._descriptor is None:
            data = self._row.tobytes()
        else:
            # Not mapped, since closing a map closes a descriptor, and that would drop this process's lock.
            data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        # A row that a new process is still allocating is left out.
        return [data[end - _ROW_BYTES : end] for end in range(_ROW_BYTES, len(data) + 1, _ROW_BYTES)]

    def _cell_of(self, name: str) -> int | None:
        if name not in self._cells:
            keys = self._row[: 2 * CAPACITY : 2].tolist()
            if _key(name) not in keys and 0 not in keys:
                return None  # Only other builds of the package can have filled the row.
            index = 2 * keys.index(_key(name) if _key(name) in keys else 0)
            self._row[index], self._cells[name] = _key(name), index + 1
        return self._cells[name]

    def _use_private_row(self) -> None:
        self._row = memoryview(bytearray(_ROW_BYTES)).cast("Q")
        self._cells: dict[str, int] = {}
        self._lock = threading.RLock()

    def _take_row(self, descriptor: int, paths: list[str]) -> None:
        # Python closes no descriptor at a fork, but a program may, and the number may now be another file's.
        if not _is_board(self._name, f"/proc/self/fd/{descriptor}"):
            raise OSError("the shared memory is closed, or this host has no /proc")
        index = next(index for index in itertools.count() if _try_lock(descriptor, index))
        # A store to a page that a full file system cannot give would kill the process.
        os.posix_fallocate(descriptor, index * _ROW_BYTES, _ROW_BYTES)
        row = mmap.mmap(descriptor, _ROW_BYTES, offset=index * _ROW_BYTES)
        with self._lock:
            self._row, self._cells = memoryview(row).cast("Q"), {}
        self._paths = [*paths, f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"]
        os.environ[VARIABLE] = " ".join([self._name, *self._paths])

    def _after_fork(self) -> None:
        self._use_private_row()
        if self._descriptor is not None:
            try:
                self._take_row(self._descriptor, self._paths)
            except OSError as error:
                self._go_private(error)

    def _go_private(self, error: OSError) -> None:
        self._descriptor = None
        logger.warning("kv-patches: /metrics will miss this process's numbers: %s", error)


@functools.cache
def _key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def _is_child() -> bool:
    # A spawned process learns of its parent only after it has imported what it is to run.
    is_spawned = "--multiprocessing-fork" in sys.orig_argv
    return is_spawned or multiprocessing.parent_process() is not None or "RAY_RAYLET_PID" in os.environ


def _is_board(name: str, path: str) -> bool:
    """Whether `path` still leads to the board. On another node, or after an exit, it may be any file."""
    try:
        return os.readlink(path).endswith(f"/{name} (deleted)")
    except OSError:
        return False


def _open_first(name: str, paths: list[str]) -> int | None:
    for path in paths:
        if _is_board(name, path):
            with contextlib.suppress(OSError):
                return os.open(path, os.O_RDWR)
    return None


def _create() -> tuple[str, int]:
    for folder in _FOLDERS:
        try:
            descriptor, path = tempfile.mkstemp(prefix="kv-patches-", dir=folder)
        except OSError as error:
            failure = error
        else:
            os.unlink(path)
            return os.path.basename(path), descriptor
    raise failure


def _try_lock(descriptor: int, index: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
    except (BlockingIOError, PermissionError):
        return False
    return True


BOARD = Board()
