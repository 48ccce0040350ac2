"""The one row on vllm-omni's scheduler that is not also on vLLM's. It runs inside those."""

from kv_patches.engine.addresses import SCHEDULER
from kv_patches.runtime import Target, members
from kv_patches.scheduler.omni.deferred_frees import PATCH, count_landed_step
from kv_patches.scheduler.releases import OMNI_SCHEDULER

_COUNTS = members(SCHEDULER, "defer_block_free", "processed_step_seq", "_drain_deferred_frees()")
ROWS = (
    Target(OMNI_SCHEDULER).each(
        "update_from_output(scheduler_output, ...)", count_landed_step, PATCH, uses=_COUNTS
    ),
)
