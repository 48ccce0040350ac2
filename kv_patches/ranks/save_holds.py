"""Block ownership on a worker: a save from a running or preempted request holds its blocks.

1. A save may read a block unless the pool has given that block out since the save was queued.
2. No save reads the null block, which stands for KV that its request does not have.
3. A cancelled save starts no read.
4. A step starts only when no save reads a block that the step was given.

The hold is not a reference in the scheduler's pool. A preemption would then free nothing and go on to the
next victim, and a store that freezes would keep the pool.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

NULL_BLOCK = 0
_POLL_SECONDS = 0.001


@dataclass(eq=False)
class HeldSave:
    request_id: str
    queued_at: int
    being_read: set[int] = field(default_factory=set)
    is_over: Callable[[], bool] | None = None
    finish: Callable[[], object] | None = None
    cancelled: bool = False


class SaveHolds:
    """The saves that one worker has yet to finish. Any thread may call it."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.saves: list[HeldSave] = []
        """Oldest first."""
        self._clock = 0
        self._given_out_at: dict[int, int] = {}

    def queue(self, request_id: str) -> HeldSave:
        """Registers a save that a thread of this process will run, inside `reading`, and then `end`."""
        with self.lock:
            self.saves.append(save := HeldSave(request_id, self._clock))
        return save

    def watch(
        self,
        request_id: str,
        blocks: Collection[int],
        is_over: Callable[[], bool] | None = None,
        finish: Callable[[], object] | None = None,
    ) -> HeldSave:
        """Registers a save that has begun to read `blocks`, and that cannot be cancelled.

        It goes on until `is_over()`. Or else its connector `end`s it, and `finish()` waits for its reads.
        """
        with self.lock:
            self.saves.append(save := HeldSave(request_id, self._clock, set(blocks), is_over, finish))
        return save

    @contextmanager
    def reading(self, save: HeldSave, blocks: Sequence[int]) -> Iterator[list[int]]:
        """Gives the indices of those of `blocks` that `save` may read, and keeps steps off them."""
        with self.lock:
            readable = [
                index
                for index, block in enumerate(() if save.cancelled else blocks)
                if block != NULL_BLOCK and self._given_out_at.get(block, 0) <= save.queued_at
            ]
            save.being_read = {blocks[index] for index in readable}
        try:
            yield readable
        finally:
            with self.lock:
                save.being_read = set()
                self.lock.notify_all()

    def end(self, save: HeldSave) -> None:
        with self.lock:
            self.saves.remove(save)

    def cancel(self, request_ids: Collection[str]) -> None:
        with self.lock:
            for save in self.saves:
                save.cancelled |= save.request_id in request_ids

    def give_out(self, blocks: Collection[int]) -> None:
        """Notes that the pool has given `blocks` out again, so that no queued save starts to read them."""
        with self.lock:
            if self.saves and blocks:
                self._clock += 1
                self._given_out_at.update(dict.fromkeys(blocks, self._clock))

    def wait(self, blocks: Collection[int] | None, seconds: float) -> bool:
        """Whether `blocks` have become safe to write. None stands for those of any cancelled save."""
        deadline = time.monotonic() + seconds
        with self.lock:
            while readers := self._readers(blocks):
                if time.monotonic() >= deadline:
                    return False
                if finish := readers[0].finish:
                    finish()
                    readers[0].being_read = set()
                else:
                    self.lock.wait(_POLL_SECONDS)
        return True

    def _readers(self, blocks: Collection[int] | None) -> list[HeldSave]:
        self.saves = [save for save in self.saves if not (save.is_over and save.is_over())]
        return [
            save
            for save in self.saves
            if save.being_read
            and (save.cancelled if blocks is None else not save.being_read.isdisjoint(blocks))
        ]
