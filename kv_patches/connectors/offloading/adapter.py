"""What the package wraps of `OffloadingConnector`, and in which order."""

from functools import partial

from kv_patches.connectors.offloading import (
    copier,
    failures,
    holds,
    load_budget,
    loads,
    resets,
    reused_ids,
    saves,
)
from kv_patches.connectors.offloading import releases as build
from kv_patches.connectors.offloading.failures import DiscardedSaves, SyncOffers
from kv_patches.connectors.offloading.load_budget import FailedSyncLoads, NoSyncLoads
from kv_patches.connectors.offloading.releases import ASSERTS_SUCCESS, BY_REQUEST, COMMON, MODULE, STATES
from kv_patches.connectors.offloading.saves import OffloadSaves, WindowStarts
from kv_patches.engine.addresses import CONNECTORS, MANAGER, OUTPUT, REPORT, REQUEST
from kv_patches.engine.targets import SCHEDULER
from kv_patches.runtime import Target, members
from kv_patches.scheduler.releases import WINDOW_SEAMS, ZEROES_LOADED_BLOCKS
from kv_patches.transfer import cache_hits, load_failures, targets
from kv_patches.transfer.saves import allocation_rows, sessions_row, worker_rows
from kv_patches.transfer.stores.rows import for_sync_loads

SAVES, LOADS, FAILURES = saves.PATCH, loads.PATCH, failures.PATCH
CONNECTOR = Target(f"{MODULE}:OffloadingConnector")
PLANNER = targets.half_of(CONNECTOR, build.PLANNER, "connector_scheduler")
CACHE = Target(f"{STATES}:OffloadingManager", inside=(PLANNER, lambda planner: [planner.manager]))
# Not as a part of the connector, since vllm-ascend's replaces the worker that vLLM's has built.
WORKER = Target(f"{MODULE}:OffloadingConnectorWorker")

_BUILD, _UPDATE = "build_connector_meta(scheduler_output)", "update_connector_output(connector_output)"
_MATCH = "get_num_new_matched_tokens(request, num_computed_tokens)"
_BIND = "bind_connector_metadata(connector_metadata)"
_OWN_TABLES, _BY_ID = ~build.BY_DICTIONARIES & ~build.TAKES_WHOLE_TABLES, ~BY_REQUEST & ~build.DRAINS_REQUESTS
_STALE_WINDOWS = build.TAKES_WHOLE_TABLES & ~build.RESETS_WINDOWS
_STATE, _JOB = f"{STATES}:RequestOffloadState", f"{STATES}:TransferJobStatus"
_CONFIG, _GROUP = f"{STATES}:SchedulerOffloadConfig", f"{STATES}:GroupOffloadConfig"
_COPIER, _OLD = f"{CONNECTORS}.offloading.worker:OffloadingWorker", f"{MODULE}:OffloadingWorker"

_OF_STATES = (
    *("_req_status", "config", "manager", f"{_GROUP}.group_idx", f"{_CONFIG}.kv_group_configs"),
    f"{_CONFIG}.blocks_per_chunk | {_CONFIG}.block_size_factor",
    *members(_STATE, "req", "req_context", "group_states"),
    *members(f"{STATES}:RequestGroupState", "block_ids", "offload_keys"),
    f"{MANAGER}.get_block_ids(request_id)",
    *members(REQUEST, "num_computed_tokens", "num_prompt_tokens", "num_tokens"),
)
_OF_JOBS = (
    *("_current_batch_jobs_to_flush", "_current_batch_load_jobs", f"{_STATE}.transfer_jobs"),
    *members(_JOB, "req_id", "keys", "is_store"),
    *members(f"{OUTPUT}:SchedulerOutput", "finished_req_ids", "preempted_req_ids"),
)
_OF_LAST_SAVES = f"{_STATE}.max_offload_tokens", "_current_batch_allocated_block_ids"
_OF_FINISHED = "_remove_request(req_id)", f"{_STATE}.make_req_context()"
_OF_DISCARDS = (
    *members(REPORT, "invalid_block_ids", "kv_connector_worker_meta"),
    "_jobs | _job_statuses | _reqs_being_stored",
)
_OF_COPIES = (
    f"{CACHE.address}.complete_store | {MODULE}:OffloadingManager.complete_store",
    *("_load_jobs | _jobs", f"{_COPIER}.get_finished() | {_OLD}.get_finished()"),
    f"{_COPIER}.submit_load | {_COPIER}.transfer_async | {_OLD}.transfer_async",
    f"{_COPIER}.submit_store | {_COPIER}.transfer_async | {_OLD}.transfer_async",
)
_OF_SYNC_LOADS = (
    *members(f"{COMMON}:TransferJob", "sync", "src_spec", "dst_spec"),
    SCHEDULER.seam("need_mamba_block_aligned_split"),
    f"{COMMON}:OffloadingConnectorMetadata.load_jobs",
)
_OF_ZEROING = (
    *("_kv_cache_config", "_connector_metadata", f"{MODULE}:OffloadingConnectorMetadata.load_jobs"),
    "vllm.v1.kv_cache_interface:KVCacheConfig.needs_kv_cache_zeroing",
)

_discards = partial(PLANNER.each, rule=DiscardedSaves)
_tables = partial(PLANNER.each, rule=OffloadSaves, when=_OWN_TABLES)
_tiers = partial(
    targets.in_scheduler(CONNECTOR).each, rule=resets.with_tiers, when=build.CAN_RESET & ~build.FENCES_RESETS
)
_budget = partial(Target.each, when=build.HAS_SYNC_LOADS)

ROWS = (
    # The names that several rules touch, or that only some releases have.
    SCHEDULER.used(SAVES, LOADS, uses=(*WINDOW_SEAMS, *cache_hits.SEAMS)),
    CONNECTOR.used(SAVES, LOADS, FAILURES, uses=("connector_scheduler", "connector_worker")),
    PLANNER.used(SAVES, LOADS, uses=_OF_STATES, when=_OWN_TABLES | _BY_ID),
    PLANNER.used(SAVES, LOADS, FAILURES, uses=_OF_JOBS, when=_BY_ID),
    PLANNER.used(SAVES, uses=("_next_stored_block_idx", "block_size_factor"), when=build.BY_DICTIONARIES),
    PLANNER.used(SAVES, uses=(*_OF_LAST_SAVES, f"{STATES}:ReqContext.req_id"), when=build.SAVES_AT_FINISH),
    PLANNER.used(SAVES, uses=_OF_FINISHED, when=build.DRAINS_REQUESTS),
    PLANNER.used(SAVES, uses=["_maybe_cleanup_finished_req"], when=build.FORGETS_AT_FINISH),
    CACHE.used(SAVES, uses=["on_request_finished"], when=build.SIGNALS_FINISH),
    PLANNER.used(LOADS, uses=[f"{_GROUP}.load_window_size_in_chunks"], when=build.HAS_LOAD_WINDOWS),
    PLANNER.used(FAILURES, uses=_OF_DISCARDS),
    PLANNER.used(FAILURES, uses=_OF_SYNC_LOADS, when=build.HAS_SYNC_LOADS),
    WORKER.used(SAVES, uses=("worker", "_unsubmitted_store_jobs", "handle_preemptions")),
    WORKER.used(FAILURES, uses=_OF_COPIES, when=ASSERTS_SUCCESS),
    CONNECTOR.used(LOADS, uses=_OF_ZEROING, when=~BY_REQUEST & ZEROES_LOADED_BLOCKS),
    # The scheduler, and the connector that it calls.
    PLANNER.built(reused_ids.follow, SAVES, when=~BY_REQUEST),
    SCHEDULER.each(
        "add_request(request)", reused_ids.add, SAVES, only_if=reused_ids.followed, when=~BY_REQUEST
    ),
    sessions_row(CONNECTOR, SAVES),
    targets.around(CONNECTOR).each(_MATCH, SyncOffers.match, FAILURES, rule=SyncOffers),
    *for_sync_loads(CONNECTOR, FAILURES, when=BY_REQUEST),
    cache_hits.recurrent_states_row(CONNECTOR, LOADS),
    *allocation_rows(CONNECTOR, SAVES, rule=holds.OffloadAllocations),
    _tiers("reset_cache()", resets.TierResets.reset, LOADS, uses=[f"{_JOB}.pending_count"]),
    _tiers(_MATCH, resets.TierResets.offer, LOADS),
    _tiers(_UPDATE, resets.TierResets.take_reports, LOADS),
    # The planner, which is the connector's half there.
    _discards(_BUILD, DiscardedSaves.discard_preempted, FAILURES, when=BY_REQUEST),
    _discards(_BUILD, DiscardedSaves.ask_for_failures, FAILURES, when=ASSERTS_SUCCESS & ~BY_REQUEST),
    PLANNER.each(_BUILD, loads.hide_preemptions, LOADS, when=~BY_REQUEST),
    PLANNER.each(_BUILD, reused_ids.hide_finishes, SAVES, when=~BY_REQUEST),
    PLANNER.each(_BUILD, WindowStarts.build, SAVES, rule=WindowStarts, when=build.BY_DICTIONARIES),
    _discards(_UPDATE, DiscardedSaves.note_failures, FAILURES, when=ASSERTS_SUCCESS),
    _discards(
        _UPDATE, DiscardedSaves.mark_failures, FAILURES, uses=[f"{_JOB}.failed"], when=~ASSERTS_SUCCESS
    ),
    PLANNER.each(_MATCH, loads.OffloadLoads.offer, LOADS, rule=loads.OffloadLoads),
    _budget(PLANNER, "_reserve_sync_load(...)", NoSyncLoads.reserve, FAILURES, rule=load_budget.for_states),
    PLANNER.built(loads.refuse_context_parallelism, LOADS, when=~build.KNOWS_DCP),
    PLANNER.each(
        "reset_cache()", resets.WindowTables.reset, SAVES, rule=resets.WindowTables, when=_STALE_WINDOWS
    ),
    PLANNER.each("reset_cache()", resets.reset, LOADS, when=build.CAN_RESET),
    _tables("update_state_after_alloc(request, ...)", OffloadSaves.admit, SAVES),
    _tables("request_finished(request, ...)", OffloadSaves.finish, SAVES),
    CACHE.each(
        "prepare_store(keys, req_context, ...)",
        OffloadSaves.save_held_chunks,
        SAVES,
        rule=saves.with_windows,
        when=_OWN_TABLES,
    ),
    # A worker. Its copier is attached before any other rule of the step needs it.
    CONNECTOR.each(_BIND, copier.attach, SAVES, FAILURES),
    CONNECTOR.each(_BIND, failures.bind, FAILURES, when=ASSERTS_SUCCESS),
    *worker_rows(CONNECTOR, holds.holds_of, SAVES),
    CONNECTOR.each("start_load_kv(...)", loads.after_zeroing, LOADS, when=~BY_REQUEST & ZEROES_LOADED_BLOCKS),
    _budget(CONNECTOR, "get_block_ids_with_load_errors()", load_budget.add_failed_blocks, FAILURES),
    *load_failures.rows(CONNECTOR, FAILURES, when=ASSERTS_SUCCESS),
    WORKER.each("prepare_store_kv(metadata)", holds.OffloadHolds.hold, SAVES, rule=holds.OffloadHolds),
    _budget(WORKER, "start_kv_transfers(metadata)", FailedSyncLoads.start, FAILURES, rule=FailedSyncLoads),
    Target(f"{COMMON}:OffloadingWorkerMetadata", ASSERTS_SUCCESS & ~BY_REQUEST).wrap(
        "aggregate(other)", failures.merge_failures, FAILURES, uses=[WORKER.seam("_connector_worker_meta")]
    ),
)
