"""Where the connector is, and the forms that it has had.

Up to 0.19 it keeps a dictionary for each kind of state, and from 0.20 one object for each request.
Up to 0.20 the workers report by request, and from 0.21 by job.
"""

from collections.abc import Collection, Iterable
from typing import Any

from kv_patches.connectors.offloading.protocols import OffloadJob, OffloadKey, OffloadPlanner, OffloadState
from kv_patches.engine.addresses import CONNECTORS
from kv_patches.engine.children import is_kind
from kv_patches.runtime import VLLM, defines, mentions, release

MODULE = f"{CONNECTORS}.offloading_connector"
PLANNER = f"{MODULE}:OffloadingConnectorScheduler"
STATES = f"{CONNECTORS}.offloading.scheduler"
COMMON = f"{CONNECTORS}.offloading.common"

BY_DICTIONARIES = defines(f"{PLANNER}._request_block_ids")
BY_REQUEST = defines(f"{PLANNER}._reqs_being_stored")
SAVES_AT_FINISH = mentions(f"{PLANNER}._build_store_jobs", "finished_req_ids")
SIGNALS_FINISH = defines(f"{STATES}:RequestOffloadState.finished_signaled")
FORGETS_AT_FINISH = SAVES_AT_FINISH & ~SIGNALS_FINISH
CAN_RESET = defines(f"{PLANNER}.reset_cache") | defines(f"{PLANNER}._stale_job_threshold")
TAKES_RESETS = defines(f"{PLANNER}._reset_fence") & ~mentions(
    f"{PLANNER}.reset_cache", "_current_batch_jobs_to_flush"
)
TAKES_WHOLE_TABLES = mentions(f"{PLANNER}._update_req_states", "is_full_table")
"""Holds from 0.33, where the connector itself saves only computed tokens, from the real block table."""
HAS_SYNC_LOADS = defines(f"{STATES}:SchedulerOffloadConfig.sync_load_budget_bytes")
HAS_LOAD_WINDOWS = release(VLLM, ">=0.30")
ASSERTS_SUCCESS = ~defines(f"{COMMON}:OffloadingWorkerMetadata.failed_jobs")
DRAINS_REQUESTS = defines(f"{PLANNER}._draining_req_ids")
"""From 0.36 a finished request's saves can be planned over several steps."""
RESETS_WINDOWS = defines(f"{PLANNER}.bind_core_block_ids")
FENCES_RESETS = defines(f"{PLANNER}._reset_fence")
KNOWS_DCP = ~defines(f"{PLANNER}._reqs_being_stored") | mentions(
    "vllm.v1.kv_offload.spec", "decode_context_parallel_size"
)


def reports_by_job(planner: OffloadPlanner) -> bool:
    return not hasattr(planner, "_reqs_being_stored")


def open_jobs(planner: OffloadPlanner) -> dict[int, OffloadJob]:
    """The loads and saves under way, by job id. Only a connector that `reports_by_job` has them."""
    return getattr(planner, "_jobs" if hasattr(planner, "_jobs") else "_job_statuses")


def open_saves(planner: OffloadPlanner) -> Iterable[Collection[OffloadKey]]:
    if reports_by_job(planner):
        return [job.keys for job in open_jobs(planner).values() if job.is_store]
    return vars(planner)["_reqs_being_stored"].values()


def fail_saves(planner: OffloadPlanner, request_id: str) -> Iterable[OffloadKey]:
    """Marks the request's open saves as failed. Before 0.34 there is no mark, and it gives their keys."""
    if not reports_by_job(planner):
        return tuple(vars(planner)["_reqs_being_stored"].get(request_id, ()))
    keys: list[OffloadKey] = []
    for job in open_jobs(planner).values():
        if job.is_store and job.req_id == request_id:
            if hasattr(job, "failed"):
                job.failed = True
            else:
                keys += job.keys
    return keys


def knows_allocations(planner: OffloadPlanner) -> bool:
    """Whether it notes the blocks that a step is given, and keeps saves off them, as it does from 0.23."""
    return hasattr(planner, "_current_batch_allocated_block_ids")


def forgets_at_finish(planner: OffloadPlanner) -> bool:
    """0.26 tells its manager of a finish before the last save, and the one with tiers then has no state."""
    return hasattr(planner, "_maybe_cleanup_finished_req") and is_kind(planner.manager, "Tiering")


def resets_tiers(planner: OffloadPlanner) -> bool:
    """Up to 0.23 the manager with tiers has only its base class's reset, which does nothing."""
    return not type(planner.manager).reset_cache.__qualname__.startswith("OffloadingManager.")


def covers_windows(planner: OffloadPlanner) -> bool:
    """Whether its lookup covers every block of a window that a load fills, as it does from 0.30."""
    return hasattr(planner.config.kv_group_configs[0], "load_window_size_in_chunks")


def blocks_per_chunk(planner: OffloadPlanner) -> int:
    name = "blocks_per_chunk" if hasattr(planner.config, "blocks_per_chunk") else "block_size_factor"
    return int(getattr(planner.config, name))


def has_save_limit(state: OffloadState) -> bool:
    return hasattr(state, "max_offload_tokens")


def owes_finish(state: OffloadState) -> bool:
    """From 0.27 the manager hears of a request's finish only after its last save."""
    return not getattr(state, "finished_signaled", True)


def state_with(planner: OffloadPlanner, context: object) -> OffloadState | None:
    if hasattr(context, "req_id"):  # from 0.22
        return planner._req_status.get(context.req_id)
    return next((state for state in planner._req_status.values() if state.req_context is context), None)


def loads_of(worker: object) -> dict[int, str | None]:
    """The request of each load that a worker has started, by job id. A load within a step has None."""
    if hasattr(worker, "_load_jobs"):  # from 0.21
        return worker._load_jobs
    return {job_id: name for job_id, (name, is_save) in vars(worker)["_jobs"].items() if not is_save}


def _gpu_and_cache(specs: Iterable[Any], is_save: bool) -> tuple[Any, Any]:
    """`specs` are a copy's source and target, up to 0.24 as a pair."""
    first, *rest = specs
    source, target = first if isinstance(first, tuple) else (first, *rest)
    return (source, target) if is_save else (target, source)


def gpu_blocks(specs: Iterable[Any], is_save: bool) -> list[int]:
    return list(_gpu_and_cache(specs, is_save)[0].block_ids.tolist())


def cache_slots(specs: Iterable[Any], is_save: bool) -> set[int]:
    """Empty for a medium from another package that does not number its slots."""
    return set(map(int, getattr(_gpu_and_cache(specs, is_save)[1], "block_ids", ())))


def forget(planner: Any, request_id: str) -> OffloadState:
    """Takes a request's state from the planner. From 0.35 its parts keep more of it by the request's id."""
    state: OffloadState = planner._req_status[request_id]
    getattr(planner, "_remove_request", planner._req_status.pop)(request_id)
    getattr(planner, "_draining_req_ids", set()).discard(request_id)
    return state


def context_of(state: Any) -> object:
    return state.make_req_context() if hasattr(state, "make_req_context") else state.req_context
