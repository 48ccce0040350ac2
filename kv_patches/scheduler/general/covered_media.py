"""Sends the V1 runner the data of every image of a new request, on a server that may compute it later.

From 0.29 the scheduler leaves out the data of an image that a load or a prefix hit covers. The V1 runner gets
a request's images only once. After a failed load, a preemption or a restart it is told to encode that image,
has nothing to encode, and the engine dies.
"""

from kv_patches.engine.addresses import OUTPUT, REQUEST
from kv_patches.engine.protocols import Scheduler, SchedulerOutput
from kv_patches.scheduler import releases

RULE = "sending covered media"
SEAMS = (f"{OUTPUT}:NewRequestData.mm_features", f"{REQUEST}.mm_features")


def may_be_computed_later(scheduler: Scheduler) -> bool:
    config = scheduler.vllm_config
    can_restart = config.model_config.is_hybrid and config.speculative_config is not None
    takes_media = config.model_config.is_multimodal_model and releases.uses_v1_runner(scheduler)
    return takes_media and (scheduler.connector is not None or can_restart)


def send_all(scheduler: Scheduler, batch: SchedulerOutput) -> None:
    for new in batch.scheduled_new_reqs:
        new.mm_features = scheduler.requests[new.req_id].mm_features
