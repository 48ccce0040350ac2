"""Keeps freed blocks out of the pool until the steps that are now in flight have come back.

A pin is one extra reference on a block, so the engine's own free runs as it always does.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

from kv_patches.runtime import Intervention
from kv_patches.scheduler.attach import attach, wrap
from kv_patches.scheduler.tracker import Tracker
from kv_patches.worker.transfers import releases
from kv_patches.worker.transfers.preemption_storm import Shortage

DEFERRED_FREES = Intervention("deferred_frees", "Frees that waited for a step in flight")


def loads_can_race_steps(scheduler: Any) -> bool:
    config = scheduler.vllm_config
    overlaps = config.scheduler_config.async_scheduling or config.parallel_config.pipeline_parallel_size > 1
    return overlaps and scheduler.connector is not None and config.kv_transfer_config.is_kv_consumer


class Pins:
    SEAMS = (
        *Shortage.SEAMS,
        f"{releases.MANAGER}.reset_prefix_cache()",
        f"{releases.POOL}.touch(blocks)",
        f"{releases.POOL}.free_blocks(ordered_blocks)",
    )

    def __init__(self, scheduler: Any) -> None:
        self.flight = attach(scheduler, Tracker).flight
        pool = scheduler.kv_cache_manager.block_pool
        self._hold, self._release = pool.touch, pool.free_blocks
        self._pins: deque[tuple[Any, list[Any]]] = deque()
        """The last batch that may use some blocks, and the blocks in the order in which to free them."""
        attach(scheduler, Shortage).frees_are_deferred = True
        wrap(scheduler.kv_cache_manager, "reset_prefix_cache", self._reset)
        wrap(scheduler, "update_from_output", self._update)

    def pin(self, blocks: Iterable[Any]) -> None:
        if real := [block for block in blocks if not block.is_null]:
            DEFERRED_FREES.record("%d blocks stay taken for a step in flight", len(real))
            self._hold(real)
            self._pins.append((self.flight.steps[-1].batch, real))

    def _update(self, update: Any, *args: Any, **kwargs: Any) -> Any:
        results = update(*args, **kwargs)
        while self._pins and self.flight.find(self._pins[0][0]) is None:
            self._release(self._pins.popleft()[1])
        return results

    def _reset(self, reset: Any) -> bool:
        """The pool refuses a reset while any block is taken, and a pin is no reason to."""
        for _, blocks in self._pins:
            self._release(blocks)
        try:
            return reset()
        finally:
            for _, blocks in self._pins:
                self._hold(blocks)
