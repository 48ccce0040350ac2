"""What the scheduler does with a step that a preemption overtook."""

from kv_patches.scheduler import (
    ascend_job_queue,
    ascend_stale_output,
    kv_delivery,
    omni_deferred_frees,
    parked_request,
    progress,
    prompt_logprobs,
    queued_session,
    reused_id,
    stale_output,
    streaming_input,
    unwritten_blocks,
)

PATCHES = (
    stale_output.PATCH,
    kv_delivery.PATCH,
    progress.PATCH,
    parked_request.PATCH,
    prompt_logprobs.PATCH,
    streaming_input.PATCH,
    queued_session.PATCH,
    reused_id.PATCH,
    unwritten_blocks.PATCH,
    ascend_stale_output.PATCH,
    ascend_job_queue.PATCH,
    omni_deferred_frees.PATCH,
)
