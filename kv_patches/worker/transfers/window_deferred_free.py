"""Symptom: a decode server with a sliding-window model now and then answers from wrong KV.

Cause: the scheduler frees the blocks that fall out of a request's window as soon as it plans the next
step, while the step in flight still uses them. A load, which is not ordered with that step, lands
in them.

Rule: on a consumer whose model drops blocks as it goes, no block returns to the pool before the
steps that were in flight at its free have come back.
"""

from typing import Any

from kv_patches.runtime import VLLM, Patch, mentions
from kv_patches.scheduler.attach import attach, on_every_scheduler, wrap
from kv_patches.worker.transfers import releases
from kv_patches.worker.transfers.pins import Pins, loads_can_race_steps


class WindowDeferredFree:
    SEAMS = (
        *Pins.SEAMS,
        "vllm.v1.core.single_type_kv_cache_manager:"
        "SingleTypeKVCacheManager.get_num_skipped_tokens(num_computed_tokens)",
    )

    def __init__(self, scheduler: Any) -> None:
        groups = scheduler.kv_cache_manager.coordinator.single_type_managers
        if loads_can_race_steps(scheduler) and any(
            g.get_num_skipped_tokens(scheduler.max_model_len) for g in groups
        ):
            self._pins = attach(scheduler, Pins)
            wrap(scheduler.kv_cache_manager.block_pool, "free_blocks", self._free)

    def _free(self, free: Any, ordered_blocks: Any, *args: Any, **kwargs: Any) -> None:
        if ordered_blocks and self._pins.flight.steps:
            ordered_blocks = list(ordered_blocks)
            self._pins.pin(ordered_blocks)
        free(ordered_blocks, *args, **kwargs)


PATCH = Patch(
    name="worker.window-deferred-free",
    symptom="With a sliding-window model, a load lands in blocks that a step in flight still uses",
    upstream=("https://github.com/vllm-project/vllm/pull/45357",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.26"),
    not_needed={
        "this build moves a window only past finished steps": mentions(
            releases.MANAGER, "num_in_flight_tokens"
        ),
    },
    hooks=(on_every_scheduler(WindowDeferredFree, *WindowDeferredFree.SEAMS),),
)
