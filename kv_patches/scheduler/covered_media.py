"""Sends the V1 runner the data of every image of a new request, on a server that may compute it later.

From 0.29 the scheduler leaves out the data of an image that a load or a prefix hit covers. The V1 runner gets
a request's images only once. After a failed load, a preemption or a restart it is told to encode that image,
has nothing to encode, and the engine dies.
"""

from collections.abc import Callable
from types import ModuleType

from kv_patches.engine.protocols import Scheduler, SchedulerOutput
from kv_patches.runtime import Hook, members, mentions, own_class, wrap
from kv_patches.scheduler import releases

_NEW_REQUEST = f"{releases.OUTPUT}:NewRequestData"
SEAMS = (f"{_NEW_REQUEST}.mm_features", f"{releases.REQUEST}.mm_features")


def _build(init: Callable[[], None], scheduler: Scheduler) -> None:
    def schedule(inner: Callable[[], SchedulerOutput]) -> SchedulerOutput:
        batch = inner()
        for new in batch.scheduled_new_reqs:
            new.mm_features = scheduler.requests[new.req_id].mm_features
        return batch

    init()
    config = scheduler.vllm_config
    can_restart = config.model_config.is_hybrid and config.speculative_config is not None
    takes_media = config.model_config.is_multimodal_model and releases.uses_v1_runner(scheduler)
    if takes_media and (scheduler.connector is not None or can_restart):
        wrap(scheduler, "schedule", schedule)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "Scheduler"), "__init__", _build)


HOOK = Hook(
    releases.MODULE,
    _apply,
    (*SEAMS, *members("vllm.config.model:ModelConfig", "is_multimodal_model", "is_hybrid")),
    when=releases.HAS_V1_RUNNER & mentions(f"{_NEW_REQUEST}.from_request", "strip_covered_mm_data"),
)
