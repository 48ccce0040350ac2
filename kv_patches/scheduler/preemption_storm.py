"""Symptom: when a decode server runs out of blocks, it preempts all of its running requests at once.

Cause: a consumer defers the free of blocks that a step in flight writes to. So a preemption returns
no block, the allocation fails again, and the scheduler goes on to the next victim.

Rule: a step that may run out of blocks waits until no step is in flight. Then every free is
immediate, and the scheduler preempts only what it must, whichever way it picks its victims.
"""

import math

from kv_patches.runtime import VLLM, Intervention, Patch
from kv_patches.scheduler import releases, waiting
from kv_patches.scheduler.attach import Rule, enables
from kv_patches.scheduler.flight import Flight
from kv_patches.scheduler.protocols import Scheduler

WAITS = Intervention(
    "shortage_waits", "Steps that waited for those in flight, in place of preempting in vain"
)


class Shortage:
    SEAMS = (
        *waiting.FLIGHT_SEAMS,
        *releases.BLOCK_COUNT_SEAMS,
        *releases.BLOCK_SIZE_SEAMS,
        "Scheduler.max_num_scheduled_tokens",
        "Scheduler.num_lookahead_tokens",
        "vllm.config.kv_transfer:KVTransferConfig.is_kv_consumer",
        f"{releases.REQUEST}.num_tokens_with_spec",
        f"{releases.REQUEST}.num_output_placeholders",
    )

    def __init__(self, scheduler: Scheduler, flight: Flight) -> None:
        self._scheduler, self._steps = scheduler, flight.steps
        self._pool = scheduler.kv_cache_manager.block_pool
        sizes = releases.block_sizes(scheduler)
        self._stride = math.gcd(*sizes)
        self._most_per_step = sum(scheduler.max_num_scheduled_tokens // size for size in sizes)
        self._most_per_request = sum(2 + scheduler.num_lookahead_tokens // size for size in sizes)

    def needs_empty_step(self) -> bool:
        if not (self._steps and self._runs_short()):
            return False
        WAITS.record("blocks ran short, so a step waits for those in flight before it preempts")
        return True

    def _runs_short(self) -> bool:
        """Whether the running requests ask for more blocks than are free. In doubt, it says that they do."""
        scheduler, stride = self._scheduler, self._stride
        free = self._pool.get_num_free_blocks()
        if free >= self._most_per_step + self._most_per_request * len(scheduler.running):
            return False
        lookahead, budget = scheduler.num_lookahead_tokens, scheduler.max_num_scheduled_tokens
        chunk = min(scheduler.vllm_config.scheduler_config.long_prefill_token_threshold or budget, budget)
        for request in scheduler.running:
            computed, pending = request.num_computed_tokens, request.num_output_placeholders
            tokens = min(request.num_tokens_with_spec + pending, computed + chunk)
            if (tokens + lookahead - 1) // stride == (computed + lookahead - 1) // stride:
                continue
            if pending and computed + 2 - pending >= request.num_prompt_tokens + request.max_tokens:
                continue  # Its last token is in flight.
            free -= releases.blocks_needed(scheduler, request, computed, tokens, lookahead)
            if free < 0:
                return True
        return False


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
    hooks=(enables(Rule.PREEMPTION_STORM, seams=(*Shortage.SEAMS, "Scheduler.defer_block_free")),),
)
