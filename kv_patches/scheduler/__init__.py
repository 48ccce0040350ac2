"""Everything that wraps the scheduler. Start at `adapter`, which calls the other files' rules in order."""

from kv_patches.scheduler import (
    block_ownership,
    deferred_frees,
    failed_loads,
    kv_delivery,
    load_deadlock,
    negative_counter,
    preemption_storm,
    prompt_logprobs,
    sessions,
    stale_output,
    unwritten_blocks,
    waiting,
)

PATCHES = (
    stale_output.PATCH,
    kv_delivery.PATCH,
    waiting.LIVELOCK_PATCH,
    waiting.PARKED_REQUEST_PATCH,
    prompt_logprobs.PATCH,
    sessions.STREAMING_INPUT_PATCH,
    sessions.QUEUED_SESSION_PATCH,
    stale_output.REUSED_ID_PATCH,
    unwritten_blocks.PATCH,
    negative_counter.PATCH,
    stale_output.ASCEND_PATCH,
    waiting.ASCEND_JOB_QUEUE_PATCH,
    deferred_frees.OMNI_PATCH,
    block_ownership.PATCH,
    deferred_frees.PATCH,
    deferred_frees.WINDOW_PATCH,
    deferred_frees.ASCEND_PATCH,
    preemption_storm.PATCH,
    failed_loads.PATCH,
    load_deadlock.PATCH,
)
