"""Symptom: a decode server now and then answers from KV that is not the request's own.

Cause: with async scheduling or pipeline parallelism, a request can finish or be preempted while a
step in flight still writes to its blocks. They are freed at once, and a load, which is not ordered
with that step, lands in them.

Rule: on a consumer, a request's blocks return to the pool only when the steps that were in flight
at its free have come back.
"""

from typing import Any

from kv_patches.runtime import VLLM, Patch
from kv_patches.scheduler.attach import attach, on_every_scheduler, wrap
from kv_patches.worker.transfers import releases
from kv_patches.worker.transfers.pins import Pins, loads_can_race_steps


class DeferredFree:
    SEAMS = (*Pins.SEAMS, f"{releases.MANAGER}.free(request)", f"{releases.MANAGER}.get_blocks(request_id)")

    def __init__(self, scheduler: Any) -> None:
        if loads_can_race_steps(scheduler):
            self._manager = scheduler.kv_cache_manager
            self._pins = attach(scheduler, Pins)
            wrap(self._manager, "free", self._free)

    def _free(self, free: Any, request: Any) -> None:
        if self._pins.flight.carries(request.request_id):
            groups = self._manager.get_blocks(request.request_id).blocks
            self._pins.pin(block for group in groups for block in reversed(group))
        free(request)


PATCH = Patch(
    name="worker.deferred-free",
    symptom="A decode server answers from wrong KV: a load landed in blocks that a step still wrote to",
    upstream=("https://github.com/vllm-project/vllm/pull/45357",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.24"),
    not_needed={"this build defers such frees itself": releases.DEFERS_FREES},
    hooks=(on_every_scheduler(DeferredFree, *DeferredFree.SEAMS),),
)
