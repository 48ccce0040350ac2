"""Symptom: a prefill server on vllm-ascend 0.23 stops for good, with requests running and its pool full.

Cause: that release turns preemption off on a `kv_producer`, so that no freed block is handed off. When
chunked prefills or loads have taken every block, each waits for another to finish.

Rule: preemption is on again where `scheduler.kv-delivery` makes it safe: with that rule running, and
only connectors that the simulation has run under preemption. Any other server keeps the vendor's measure.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import ASCEND, Hook, Patch, Side, activity, logger, mentions, own_class, wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.attach import ENABLED

NAME = "scheduler.ascend-producer-preemption"
_DELIVERY = "scheduler.kv-delivery"

_STORE = "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.ascend_store_connector"
PROVED = {*releases.ASCEND_MOONCAKE_MODULES, _STORE}
"""By module, so a connector that derives from one of them is not among them."""


class _Producer(Scheduler, Protocol):
    _disable_preemption: bool


def _allow_preemption(init: Callable[[], None], scheduler: _Producer) -> None:
    init()
    if not scheduler._disable_preemption or _DELIVERY not in ENABLED:
        return
    kinds = map(type, releases.leaf_connectors(scheduler.connector))
    if unproved := [kind.__name__ for kind in kinds if kind.__module__ not in PROVED]:
        logger.warning(
            "kv-patches: preemption stays off, since it is not proved safe with %s. Keep max_num_seqs low "
            "enough for that many whole prompts to fit the KV cache, or this server can stop for good.",
            ", ".join(unproved),
        )
        return
    scheduler._disable_preemption = False
    activity.mark(NAME)
    logger.info("kv-patches: preemption is on again, since %s keeps hand-offs whole", _DELIVERY)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "BalanceScheduler"), "__init__", _allow_preemption)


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
        "this build's prefill servers preempt": ~mentions(releases.BALANCE_MODULE, "_disable_preemption")
    },
    needs=(_DELIVERY, "scheduler.stale-output", "worker.load-deadlock", "worker.ascend-store-steps"),
    hooks=(
        Hook(
            releases.BALANCE_MODULE,
            _apply,
            (
                "BalanceScheduler.__init__(...)",
                "BalanceScheduler._disable_preemption",
                *releases.CHILDREN_SEAMS,
            ),
        ),
    ),
    side=Side.PREFILL,
    active_if=activity.when_marked,
)
