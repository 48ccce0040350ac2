"""Symptom: a Mooncake store gets KV that was never computed, or a cache reset kills the engine.

Cause: the connector plans its saves and loads from its own copy of each request's state. That copy
misses a window that moves, a hit that the scheduler declines, and a request that resumes at once.

Rule: it plans from the scheduler's state, as `stores.steps` says.
"""

from kv_patches.connectors.mooncake_store import releases
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import VLLM, Message, Patch
from kv_patches.scheduler.releases import window_groups
from kv_patches.transfer.stores.steps import WholeHits


def whole_hits(store: object, scheduler: Scheduler) -> WholeHits | None:
    # With EAGLE, the lookup itself drops the last block of a hit.
    is_needed = window_groups(scheduler) and not vars(scheduler)["use_eagle"]
    return WholeHits(scheduler, cuts_a_block=True) if is_needed else None


PATCH = Patch(
    name="worker.store-steps",
    symptom="With MooncakeStoreConnector, uncomputed KV is stored, or a cache reset kills the engine",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.21,<0.35"),
    not_needed={**releases.ABSENT, "its connector follows the scheduler": releases.KNOWS_READMISSION},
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
