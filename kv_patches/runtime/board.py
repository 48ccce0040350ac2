"""Where a server's processes post their numbers, so that the one that serves /metrics can add them up.

The board is a private temporary folder, with one small file for each number of each process. The
server's first process names it in the environment, and removes it on exit. No process ever waits
for another, and the engine's own messages stay as they are.
"""

import atexit
import multiprocessing
import os
import shutil
import tempfile
import uuid
from collections import Counter
from pathlib import Path

from kv_patches.runtime.log import logger

VARIABLE = "KV_PATCHES_BOARD"


class Board:
    def __init__(self) -> None:
        self._folder: Path | None = None
        self._warned = False
        self._take_name()
        os.register_at_fork(after_in_child=self._take_name)

    def _take_name(self) -> None:
        self._writer = uuid.uuid4().hex

    def open(self) -> None:
        # A server that another program starts inherits that program's environment, but not its board.
        is_child = multiprocessing.parent_process() is not None or "RAY_RAYLET_PID" in os.environ
        if not (is_child and os.environ.get(VARIABLE)):
            os.environ[VARIABLE] = os.path.join(tempfile.gettempdir(), f"kv-patches-{self._writer}")
            atexit.register(self._remove, self._writer)
        self._folder = Path(os.environ[VARIABLE])

    def _remove(self, owner: str) -> None:
        if self._folder and self._writer == owner:
            shutil.rmtree(self._folder, ignore_errors=True)

    def post(self, name: str, value: int) -> None:
        """Sets this process's share of the number."""
        if self._folder is None:
            return
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            # Overwritten in place, so that a reader never finds it empty once it has had a value.
            descriptor = os.open(self._folder / f"{name}@{self._writer}", os.O_WRONLY | os.O_CREAT, 0o600)
            with open(descriptor, "wb", buffering=0) as file:
                file.write(value.to_bytes(8, "little"))
        except OSError as error:
            if not self._warned:
                self._warned = True
                logger.warning("kv-patches: /metrics will miss this process's numbers: %s", error)

    def totals(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for file in self._folder.glob("*@*") if self._folder else ():
            totals[file.name.partition("@")[0]] += int.from_bytes(file.read_bytes(), "little")
        return totals


BOARD = Board()
