"""The saves that one worker has yet to finish, and which blocks they may still read.

1. A save may read a block unless the pool has given that block out since the save was queued.
2. No save reads the null block, which stands for KV that its request does not have.
3. A cancelled save reads nothing more.
4. A step starts only when no put reads a block that the step was given. It waits for one put at most.

The runner's thread queues and cancels saves. One sending thread runs them in order.
"""

import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

NULL_BLOCK = 0


@dataclass
class QueuedSave:
    request_id: str
    step: int
    cancelled: bool = False


class PendingSaves:
    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._saves: deque[QueuedSave] = deque()
        self._step = 0
        self._allocated_at: dict[int, int] = {}
        self._being_read: set[int] = set()

    def add(self, request_id: str) -> None:
        with self.lock:
            self._saves.append(QueuedSave(request_id, self._step))

    def cancel(self, request_ids: Collection[str]) -> None:
        with self.lock:
            for save in self._saves:
                save.cancelled |= save.request_id in request_ids

    def give_out(self, blocks: Collection[int]) -> None:
        """From now on, no save that is already queued starts to read `blocks`."""
        with self.lock:
            if self._saves:
                self._step += 1
                self._allocated_at.update(dict.fromkeys(blocks, self._step))

    def wait_for_put(self, blocks: Collection[int] | None, timeout: float) -> bool:
        """Whether `blocks` are safe to write. None stands for those of any cancelled save."""

        def is_safe() -> bool:
            if not self._being_read:
                return True
            return not self.running.cancelled if blocks is None else self._being_read.isdisjoint(blocks)

        with self.lock:
            return self.lock.wait_for(is_safe, timeout)

    @property
    def running(self) -> QueuedSave:
        return self._saves[0]

    @contextmanager
    def reading(self, blocks: Sequence[int]) -> Iterator[list[int]]:
        """Gives the indices of those of `blocks` that the running save may read, and keeps steps off them."""
        with self.lock:
            save = self.running
            readable = [
                index
                for index, block in enumerate(() if save.cancelled else blocks)
                if block != NULL_BLOCK and self._allocated_at.get(block, 0) <= save.step
            ]
            self._being_read = {blocks[index] for index in readable}
        try:
            yield readable
        finally:
            with self.lock:
                self._being_read = set()
                self.lock.notify_all()

    def finish_running(self) -> None:
        with self.lock:
            self._saves.popleft()
