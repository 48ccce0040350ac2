"""Symptom: vllm-ascend's store gets the wrong KV, a request that resumes is answered wrongly or kills the
engine, or blocks leak.

Cause: the connector plans its saves and loads from its own copy of each request's state. That copy
misses a window that moves, a hit that the scheduler declines, and several ways in which a request resumes.

Rule: it plans from the scheduler's state, as `stores.steps` says.
"""

from collections.abc import Callable
from types import ModuleType

from kv_patches.connectors.ascend_store import releases, saves
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import ASCEND, Hook, Patch, members, own_class, wrap
from kv_patches.scheduler.releases import REQUEST, WINDOW_SEAMS
from kv_patches.transfer.saves import scheduler_hook
from kv_patches.transfer.stores import steps
from kv_patches.transfer.stores.sending import THREAD


def _start(scheduler: Scheduler, connector: steps.StoreConnector) -> None:
    store = connector.connector_scheduler
    steps.StoreSteps(scheduler, store, by_layer=bool(vars(store)["use_layerwise"]))
    _mend_whole_hits(scheduler, connector)


def _mend_whole_hits(scheduler: Scheduler, connector: steps.StoreConnector) -> None:
    if not vars(connector.connector_scheduler)["use_layerwise"]:
        steps.end_hits_on_a_block(scheduler, connector.connector_scheduler, cuts_a_block=False)


WHOLE_HITS = scheduler_hook(
    releases.CONNECTOR,
    _mend_whole_hits,
    (
        *WINDOW_SEAMS,
        f"{releases.CONNECTOR}.connector_scheduler",
        *members(releases.SCHEDULER, "use_layerwise", "get_num_new_matched_tokens(request, ...)"),
        *members(REQUEST, "num_tokens", "prompt_token_ids"),
    ),
    releases.KNOWS_READMISSION,
)
"""The one rule that the releases which follow the scheduler still need."""


def _in_every_group(skips: Callable[..., bool], _: object, *args: object, **kwargs: object) -> bool:
    """Stock skips them for recurrent states, and stores them for a window."""
    return True


def _skip_null_blocks(module: ModuleType) -> None:
    wrap(own_class(module, THREAD), "_skip_null_blocks", _in_every_group)


PATCH = Patch(
    name="worker.ascend-store-steps",
    symptom="With AscendStoreConnector, a window or a resumption gives wrong KV or kills the engine",
    upstream=(),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested("<0.35"),
    not_needed={"its store follows the scheduler": releases.KNOWS_READMISSION},
    hooks=(
        *steps.hooks(releases.CONNECTOR, releases.SCHEDULER, _start, "KVPoolScheduler.use_layerwise"),
        # The scheduler's tables have the null block for KV that is gone, which no put may read.
        saves.GUARD_PUTS,
        Hook(
            releases.THREADS_MODULE,
            _skip_null_blocks,
            (f"{THREAD}._skip_null_blocks(...)",),
            releases.CAN_SKIP_NULL_BLOCKS,
        ),
    ),
    connector=releases.NAME,
    cause="The store connector forgot a request that was preempted between two steps and resumed at once",
    messages=(
        "is not in _unfinished_requests, but it is scheduled",
        "is not in _request_trackers, but it is scheduled",
    ),
)
