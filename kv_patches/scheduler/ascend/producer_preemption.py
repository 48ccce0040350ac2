"""Symptom: a prefill server on vllm-ascend 0.23 stops for good, with requests running and its pool full.

Cause: that release turns preemption off on a `kv_producer`, so that no freed block is handed off. When
chunked prefills or loads have taken every block, each waits for another to finish.

Rule: preemption is on again where `scheduler.kv-delivery` makes it safe: with that rule running, and
only connectors that the simulation has run under preemption. Any other server keeps the vendor's measure.
"""

from typing import Protocol

from kv_patches.engine import proved
from kv_patches.engine.children import leaf_connectors
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import ASCEND, Patch, Side, activity, logger, mentions
from kv_patches.scheduler.ascend import releases as ascend
from kv_patches.scheduler.rules import ENABLED

NAME = "scheduler.ascend-producer-preemption"
_DELIVERY = "scheduler.kv-delivery"


class _Producer(Scheduler, Protocol):
    _disable_preemption: bool


def allow_preemption(scheduler: _Producer) -> None:
    if not scheduler._disable_preemption or _DELIVERY not in ENABLED:
        return
    leaves, safe = leaf_connectors(scheduler.connector), proved.PREEMPTED_ON_A_PRODUCER
    if unproved := [type(leaf).__name__ for leaf in leaves if not proved.is_among(leaf, safe)]:
        logger.warning(
            "kv-patches: preemption stays off, since it is not proved safe with %s. Keep max_num_seqs low "
            "enough for that many whole prompts to fit the KV cache, or this server can stop for good.",
            ", ".join(unproved),
        )
        return
    scheduler._disable_preemption = False
    activity.mark(NAME)
    logger.info("kv-patches: preemption is on again, since %s keeps hand-offs whole", _DELIVERY)


PATCH = Patch(
    name=NAME,
    symptom="A prefill server stops for good when chunked prefills fill its pool",
    upstream=(
        "https://github.com/vllm-project/vllm-ascend/issues/15802",
        "https://github.com/vllm-project/vllm-ascend/pull/14233",
    ),
    engine=ASCEND,
    offered=">=0.18",
    tested=("0.23.0.post1",),
    not_needed={
        "this build's prefill servers preempt": ~mentions(ascend.BALANCE_MODULE, "_disable_preemption")
    },
    needs=(_DELIVERY, "scheduler.stale-output", "worker.load-deadlock"),
    side=Side.PREFILL,
    active_if=activity.when_marked,
)
