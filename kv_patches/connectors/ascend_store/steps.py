"""Symptom: vllm-ascend's store gets the wrong KV, a request that resumes is answered wrongly or kills the
engine, or blocks leak.

Cause: the connector plans its saves and loads from its own copy of each request's state. That copy
misses a window that moves, a hit that the scheduler declines, and several ways in which a request resumes.

Rule: it plans from the scheduler's state, as `stores.steps` says. On 0.30, a model with a window
waits for the saves of the step before, as on 0.29, since their blocks may have left the window by then.
"""

from typing import Any

from kv_patches.connectors.ascend_store import releases
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import ASCEND, Inner, Patch
from kv_patches.scheduler.releases import window_groups
from kv_patches.transfer.stores.releases import moves_layers
from kv_patches.transfer.stores.steps import WholeHits


def whole_hits(store: object, scheduler: Scheduler) -> WholeHits | None:
    is_needed = window_groups(scheduler) and not moves_layers(store)
    return WholeHits(scheduler, cuts_a_block=False) if is_needed else None


class LastSaves:
    def __init__(self) -> None:
        self._savers: set[str] = set()

    def build(self, build: Inner[Any]) -> object:
        metadata = build()
        metadata.released_req_ids |= self._savers
        self._savers = {job.req_id for job in metadata.requests if job.can_save}
        return metadata


def last_saves(store: object, scheduler: Scheduler) -> LastSaves | None:
    return LastSaves() if window_groups(scheduler) and not moves_layers(store) else None


def skip_null_blocks(skips: Inner[bool], thread: object) -> bool:
    """Stock skips them for recurrent states, and stores them for a window."""
    return True


PATCH = Patch(
    name="worker.ascend-store-steps",
    symptom="With AscendStoreConnector, a window or a resumption gives wrong KV or kills the engine",
    upstream=(),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested("<0.35"),
    not_needed={"its store follows the scheduler": releases.KNOWS_READMISSION},
    connector=releases.NAME,
    cause="The store connector forgot a request that was preempted between two steps and resumed at once",
    messages=(
        "is not in _unfinished_requests, but it is scheduled",
        "is not in _request_trackers, but it is scheduled",
    ),
)
