"""Keeps a place among `max_loras` for the adapter of a running request that a rule skips.

The scheduler counts only the adapters of the requests that it schedules, and admits others up to the limit.
When the skipped request runs again the step has one adapter too many, and the engine dies.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kv_patches.engine.addresses import REQUEST
from kv_patches.engine.protocols import Scheduler

SEAMS = (
    *("pause_state", "_pause_state"),
    "vllm.v1.core.sched.interface:PauseState.PAUSED_NEW",
    "vllm.config.lora:LoRAConfig.max_loras",
    f"{REQUEST}.lora_request",
)


def _has_too_many(scheduler: Scheduler) -> bool:
    if (config := scheduler.vllm_config.lora_config) is None:
        return False
    requests = scheduler.requests.values()
    return len({each.lora_request.lora_int_id for each in requests if each.lora_request}) > config.max_loras


@contextmanager
def keeping_their_places(scheduler: Scheduler) -> Iterator[None]:
    """Admits no request during a pass that skips some, if there are more adapters than `max_loras`."""
    state: Any = scheduler.pause_state
    if state.name != "UNPAUSED" or not _has_too_many(scheduler):
        yield
        return
    scheduler._pause_state = type(state).PAUSED_NEW
    try:
        yield
    finally:
        scheduler._pause_state = state
