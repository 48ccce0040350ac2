"""What the scheduler does with a transfer's blocks, from its start to its end."""

from kv_patches.runtime import Patch
from kv_patches.worker.transfers import (
    ascend_deferred_free,
    block_ownership,
    deferred_free,
    failed_loads,
    load_deadlock,
    preemption_storm,
    window_deferred_free,
)

PATCHES: tuple[Patch, ...] = (
    block_ownership.PATCH,
    deferred_free.PATCH,
    window_deferred_free.PATCH,
    ascend_deferred_free.PATCH,
    preemption_storm.PATCH,
    failed_loads.PATCH,
    load_deadlock.PATCH,
)
