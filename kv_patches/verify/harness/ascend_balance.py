"""vllm-ascend 0.18's balance scheduler, in a process that also runs the other schedulers.

A server imports it only on request. It then takes the name of vLLM's, and the async one derives from it.
"""

from unittest import mock

from vllm.v1.core.sched import scheduler
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

with mock.patch.object(scheduler, "Scheduler", scheduler.Scheduler):
    from vllm_ascend.patch.platform.patch_balance_schedule import BalanceScheduler


class AsyncBalanceScheduler(AsyncScheduler, BalanceScheduler):
    pass
