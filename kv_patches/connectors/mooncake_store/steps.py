"""Symptom: a Mooncake store gets KV that was never computed, or a cache reset kills the engine.

Cause: the connector plans its saves and loads from its own copy of each request's state. That copy
misses a window that moves, a hit that the scheduler declines, and a request that resumes at once.

Rule: it plans from the scheduler's state, as `stores.steps` says.
"""

from kv_patches.connectors.mooncake_store import releases, saves
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import VLLM, Message, Patch
from kv_patches.transfer.saves import scheduler_hook
from kv_patches.transfer.stores import steps


def _start(scheduler: Scheduler, connector: steps.StoreConnector) -> None:
    steps.StoreSteps(scheduler, connector.connector_scheduler)


def _mend_whole_hits(scheduler: Scheduler, connector: steps.StoreConnector) -> None:
    # With EAGLE, the lookup itself drops the last block of a hit.
    if not vars(scheduler)["use_eagle"]:
        steps.end_hits_on_a_block(scheduler, connector.connector_scheduler, cuts_a_block=True)


PATCH = Patch(
    name="worker.store-steps",
    symptom="With MooncakeStoreConnector, uncomputed KV is stored, or a cache reset kills the engine",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.21,<0.35"),
    not_needed={**releases.ABSENT, "its connector follows the scheduler": releases.KNOWS_READMISSION},
    hooks=(
        *steps.hooks(releases.CONNECTOR, releases.SCHEDULER, _start),
        scheduler_hook(
            releases.CONNECTOR, _mend_whole_hits, ("Scheduler.use_eagle",), releases.CUTS_WHOLE_HITS
        ),
        # The scheduler's tables have the null block for KV that is gone, which no put may read.
        saves.GUARD_PUTS,
    ),
    connector=releases.NAME,
    cause="The store connector forgot a request that was preempted between two steps and resumed at once",
    messages=(
        "assert request.req_id in self._unfinished_requests",
        Message("request_real = request_tuple[0]", within="build_connector_meta", is_common=True),
        Message(
            "assert tracker is not None",
            cause="The store connector had not seen a request that ended in the queue",
            within="request_finished",
        ),
    ),
)
