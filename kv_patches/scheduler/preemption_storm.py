"""Symptom: when a decode server runs out of blocks, it preempts all of its running requests at once.

Cause: a consumer defers the free of blocks that a step in flight writes to. So a preemption returns
no block, the allocation fails again, and the scheduler goes on to the next victim.

Rule: a running request may take blocks whose free is deferred. Its step comes after those in flight,
on every rank, and only a load does not. So the scheduler preempts what it would without a connector,
and leaves no running request out of a step.
"""

from collections.abc import Callable

from kv_patches.runtime import VLLM, Intervention, Patch
from kv_patches.scheduler import releases
from kv_patches.scheduler.attach import Rule, enables
from kv_patches.scheduler.deferred_frees import DeferredFrees
from kv_patches.scheduler.protocols import KVCacheBlocks, Request, Scheduler
from kv_patches.worker import preemption_order

REUSED = Intervention(
    "shortage_waits", "Allocations that took blocks whose free was deferred, in place of preempting in vain"
)


class Shortage:
    def __init__(self, scheduler: Scheduler, frees: DeferredFrees) -> None:
        self._scheduler, self._frees = scheduler, frees
        self._pool = scheduler.kv_cache_manager.block_pool
        sizes = releases.block_sizes(scheduler)
        self._most_per_step = sum(scheduler.max_num_scheduled_tokens // size for size in sizes)
        self._most_per_request = sum(2 + scheduler.num_lookahead_tokens // size for size in sizes)

    def is_possible(self) -> bool:
        """Whether the running requests could ask for more blocks than are free."""
        most = self._most_per_step + self._most_per_request * len(self._scheduler.running)
        return self._pool.get_num_free_blocks() < most

    def finishing(self) -> list[Request]:
        """With more than two PP stages, the engine plans steps past a last token that is in flight."""
        if self._scheduler.vllm_config.parallel_config.pipeline_parallel_size <= 2:
            return []
        return [
            request
            for request in self._scheduler.running
            if not request.spec_token_ids
            and 0 < request.max_tokens - request.num_output_tokens <= request.num_output_placeholders
        ]

    def allocate_slots(
        self, allocate: Callable[[Request], KVCacheBlocks | None], request: Request
    ) -> KVCacheBlocks | None:
        blocks = allocate(request)
        if blocks is None and request.status.name == "RUNNING" and self._frees.deferred():
            with self._frees.in_the_pool():
                blocks = allocate(request)
            if blocks is not None:
                REUSED.record("request %r took blocks whose free was deferred", request.request_id)
        return blocks


PATCH = Patch(
    name="worker.preemption-storm",
    symptom="A decode server that runs out of blocks preempts all of its running requests at once",
    upstream=(
        "https://github.com/vllm-project/vllm/issues/49675",
        "https://github.com/vllm-project/vllm-ascend/issues/14055",
        "https://github.com/vllm-project/vllm-ascend/issues/16315",
    ),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.24,<0.30"),
    not_needed={
        "only worker.deferred-free defers frees here, and it brings this rule": releases.FREES_AT_ONCE,
        "this build preempts no request whose blocks are in flight": releases.SPARES_BLOCKS_IN_FLIGHT,
    },
    needs=("worker.store-saves",),
    hooks=(
        enables(
            Rule.PREEMPTION_STORM,
            seams=(*DeferredFrees.SEAMS, "Scheduler.defer_block_free", "Scheduler.deferred_frees"),
        ),
        # A step can now write to the blocks of a request that it preempts, which a connector may be saving.
        preemption_order.HOOK,
    ),
)
