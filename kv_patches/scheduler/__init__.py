"""Everything that wraps the scheduler. Start at `adapter`, which calls the other files' rules in order."""

from kv_patches.scheduler import (
    block_ownership,
    deferred_frees,
    failed_loads,
    load_deadlock,
    negative_counter,
    runner_state,
    sessions,
    stale_output,
    unwritten_blocks,
    waiting,
)

PATCHES = (
    stale_output.PATCH,
    stale_output.KV_DELIVERY_PATCH,
    waiting.LIVELOCK_PATCH,
    waiting.PARKED_REQUEST_PATCH,
    stale_output.PROMPT_LOGPROBS_PATCH,
    sessions.STREAMING_INPUT_PATCH,
    sessions.QUEUED_SESSION_PATCH,
    stale_output.REUSED_ID_PATCH,
    unwritten_blocks.PATCH,
    negative_counter.PATCH,
    runner_state.PATCH,
    stale_output.ASCEND_PATCH,
    waiting.ASCEND_JOB_QUEUE_PATCH,
    deferred_frees.OMNI_PATCH,
    block_ownership.PATCH,
    deferred_frees.PATCH,
    deferred_frees.WINDOW_PATCH,
    deferred_frees.ASCEND_PATCH,
    deferred_frees.STORM_PATCH,
    failed_loads.PATCH,
    load_deadlock.PATCH,
)
