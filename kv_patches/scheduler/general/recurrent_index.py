"""Has the V1 runner forget where a request's recurrent state lies, when the request arrives as a new one.

With prefix caching, the runner keeps the index of each request's state block. It forgets that only if a step
that runs some request names the request as finished, preempted or resumed. A session that starts again, a
request that resumes as new and one that reuses an id would read their state from the old place.
"""

from typing import Any

from kv_patches.engine.protocols import Result, SchedulerOutput
from kv_patches.runtime import Inner


def forget_new_requests(update: Inner[Result], runner: Any, scheduler_output: SchedulerOutput) -> Result:
    for new in scheduler_output.scheduled_new_reqs:
        runner.mamba_state_idx.pop(new.req_id, None)
    return update(scheduler_output)
