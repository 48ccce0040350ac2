"""What the package wraps of `OffloadingConnector`, and in which order."""

from kv_patches.connectors.offloading import (
    copier,
    failures,
    holds,
    load_budget,
    loads,
    releases,
    reused_ids,
    saves,
)
from kv_patches.connectors.offloading.failures import DiscardedSaves, FailedCopies, SyncOffers
from kv_patches.connectors.offloading.load_budget import FailedSyncLoads
from kv_patches.connectors.offloading.releases import (
    ASSERTS_SUCCESS,
    BY_REQUEST,
    COMMON,
    HAS_SYNC_LOADS,
    STATES,
)
from kv_patches.connectors.offloading.reused_ids import ReusedOffloadIds
from kv_patches.connectors.offloading.saves import OffloadSaves
from kv_patches.engine.addresses import CONNECTORS, MANAGER, OUTPUT, REPORT, REQUEST
from kv_patches.engine.targets import SCHEDULER
from kv_patches.runtime import VLLM, Target, members, release
from kv_patches.scheduler.releases import WINDOW_SEAMS, ZEROES_LOADED_BLOCKS
from kv_patches.transfer import cache_hits, load_failures, targets
from kv_patches.transfer.saves import allocation_rows, sessions_row, worker_rows
from kv_patches.transfer.stores.rows import for_sync_loads

SAVES, LOADS, FAILURES = saves.PATCH, loads.PATCH, failures.PATCH
CONNECTOR = Target(f"{releases.MODULE}:OffloadingConnector")
PLANNER = targets.half_of(CONNECTOR, releases.PLANNER, "connector_scheduler")
CACHE = Target(f"{STATES}:OffloadingManager", inside=(PLANNER, lambda planner: [planner.manager]))
WORKER = Target(
    f"{releases.MODULE}:OffloadingConnectorWorker",
    inside=(CONNECTOR, lambda each: filter(None, [each.connector_worker])),
)

_BUILD, _UPDATE = "build_connector_meta(scheduler_output)", "update_connector_output(connector_output)"
_BIND = "bind_connector_metadata(connector_metadata)"
_OWN_TABLES = ~releases.BY_DICTIONARIES & ~releases.TAKES_WHOLE_TABLES
_BY_ID = ~BY_REQUEST & ~releases.DRAINS_REQUESTS
_STATE, _JOB = f"{STATES}:RequestOffloadState", f"{STATES}:TransferJobStatus"
_OF_STATES = (
    *("_req_status", "config", "manager", f"{STATES}:GroupOffloadConfig.group_idx"),
    Target(f"{STATES}:SchedulerOffloadConfig").seam("kv_group_configs"),
    Target(f"{STATES}:SchedulerOffloadConfig").seam("blocks_per_chunk | block_size_factor"),
    *members(_STATE, "req", "req_context", "group_states"),
    *members(f"{STATES}:RequestGroupState", "block_ids", "offload_keys"),
    f"{MANAGER}.get_block_ids(request_id)",
    *members(REQUEST, "num_computed_tokens", "num_prompt_tokens", "num_tokens"),
)
_OF_JOBS = (
    *("_jobs | _job_statuses", "_current_batch_jobs_to_flush", "_current_batch_load_jobs"),
    *(
        f"{_STATE}.transfer_jobs",
        f"{STATES}:TransferJob.req_id",
        *members(_JOB, "req_id", "keys", "is_store"),
    ),
    *members(f"{OUTPUT}:SchedulerOutput", "finished_req_ids", "preempted_req_ids"),
)
_OF_LAST_SAVES = (
    f"{_STATE}.max_offload_tokens",
    "_current_batch_allocated_block_ids",
    f"{STATES}:ReqContext.req_id",
)
_OF_DISCARDS = (
    *members(REPORT, "invalid_block_ids", "kv_connector_worker_meta"),
    " | ".join(f"{home}:OffloadingManager.complete_store" for home in (STATES, releases.MODULE)),
)
_COPIER, _OLD_COPIER = (
    f"{CONNECTORS}.offloading.worker:OffloadingWorker",
    f"{releases.MODULE}:OffloadingWorker",
)
_OF_COPIES = (
    *("worker", "_load_jobs | _jobs", f"{_COPIER}.get_finished() | {_OLD_COPIER}.get_finished()"),
    *(
        f"{_COPIER}.{name} | {_COPIER}.transfer_async | {_OLD_COPIER}.transfer_async"
        for name in ("submit_load", "submit_store")
    ),
)
_OF_SYNC_LOADS = (
    *members(f"{COMMON}:TransferJob", "sync", "src_spec", "dst_spec"),
    f"{COMMON}:OffloadingConnectorMetadata.load_jobs",
)
_OF_ZEROING = (
    *("_kv_cache_config", "_connector_metadata", f"{releases.MODULE}:OffloadingConnectorMetadata.load_jobs"),
    "vllm.v1.kv_cache_interface:KVCacheConfig.needs_kv_cache_zeroing",
)

ROWS = (
    # The names that several rules touch, or that only some releases have.
    SCHEDULER.used(SAVES, LOADS, uses=(*WINDOW_SEAMS, *cache_hits.SEAMS)),
    PLANNER.used(SAVES, LOADS, uses=_OF_STATES, when=_OWN_TABLES | _BY_ID),
    PLANNER.used(SAVES, LOADS, FAILURES, uses=_OF_JOBS, when=_BY_ID),
    PLANNER.used(SAVES, uses=("_next_stored_block_idx", "block_size_factor"), when=releases.BY_DICTIONARIES),
    PLANNER.used(SAVES, uses=_OF_LAST_SAVES, when=releases.SAVES_AT_FINISH),
    PLANNER.used(
        SAVES, uses=["_maybe_cleanup_finished_req"], when=releases.SAVES_AT_FINISH & ~releases.SIGNALS_FINISH
    ),
    CACHE.used(SAVES, uses=["on_request_finished"], when=releases.SIGNALS_FINISH),
    PLANNER.used(
        LOADS, uses=[f"{STATES}:GroupOffloadConfig.load_window_size_in_chunks"], when=release(VLLM, ">=0.30")
    ),
    PLANNER.used(
        FAILURES, uses=("_jobs | _job_statuses", f"{_JOB}.failed", f"{_JOB}.is_store"), when=~ASSERTS_SUCCESS
    ),
    # The scheduler, and the connector that it calls.
    PLANNER.built(reused_ids.follow, SAVES, uses=[CONNECTOR.seam("connector_scheduler")], when=_BY_ID),
    SCHEDULER.each(
        "add_request(request)",
        ReusedOffloadIds.add,
        SAVES,
        rule=ReusedOffloadIds,
        only_if=reused_ids.is_followed,
        when=_BY_ID,
    ),
    sessions_row(CONNECTOR, SAVES),
    targets.around(CONNECTOR).each(
        "get_num_new_matched_tokens(...)", SyncOffers.match, FAILURES, rule=SyncOffers
    ),
    *for_sync_loads(
        CONNECTOR, lambda connector, scheduler: scheduler.connector is not connector, FAILURES, BY_REQUEST
    ),
    cache_hits.recurrent_states_row(CONNECTOR, LOADS),
    *allocation_rows(CONNECTOR, SAVES, rule=holds.OffloadAllocations),
    # The planner, which is the connector's half there. Only the first rule of a step sees every preemption.
    PLANNER.each(_BUILD, DiscardedSaves.discard_preempted, FAILURES, rule=DiscardedSaves, when=BY_REQUEST),
    PLANNER.each(
        _BUILD,
        DiscardedSaves.ask_for_failures,
        FAILURES,
        rule=DiscardedSaves,
        when=ASSERTS_SUCCESS & ~BY_REQUEST,
    ),
    PLANNER.each(_BUILD, loads.hide_preemptions, LOADS, when=~BY_REQUEST),
    PLANNER.each(_BUILD, reused_ids.hide_finishes, SAVES, when=_BY_ID),
    PLANNER.each(
        _BUILD, saves.WindowStarts.build, SAVES, rule=saves.WindowStarts, when=releases.BY_DICTIONARIES
    ),
    PLANNER.each(
        _UPDATE,
        DiscardedSaves.note_failures,
        FAILURES,
        rule=DiscardedSaves,
        uses=_OF_DISCARDS,
        when=ASSERTS_SUCCESS,
    ),
    PLANNER.each(_UPDATE, DiscardedSaves.mark_failures, FAILURES, rule=DiscardedSaves, when=~ASSERTS_SUCCESS),
    PLANNER.each(
        "get_num_new_matched_tokens(request, num_computed_tokens)",
        loads.OffloadLoads.offer,
        LOADS,
        rule=loads.OffloadLoads,
    ),
    PLANNER.each(
        "_reserve_sync_load(...)",
        load_budget.NoSyncLoads.reserve,
        FAILURES,
        rule=load_budget.no_sync_loads,
        uses=[SCHEDULER.seam("need_mamba_block_aligned_split")],
        when=HAS_SYNC_LOADS,
    ),
    PLANNER.each("reset_cache()", loads.reset, LOADS, when=releases.CAN_RESET),
    PLANNER.each(
        "update_state_after_alloc(request, ...)",
        OffloadSaves.admit,
        SAVES,
        rule=OffloadSaves,
        when=_OWN_TABLES,
    ),
    PLANNER.each(
        "request_finished(request, ...)", OffloadSaves.finish, SAVES, rule=OffloadSaves, when=_OWN_TABLES
    ),
    CACHE.each(
        "prepare_store(keys, req_context, ...)",
        OffloadSaves.save_held_chunks,
        SAVES,
        rule=saves.with_windows,
        when=_OWN_TABLES,
    ),
    # A worker.
    CONNECTOR.each(_BIND, copier.attach, SAVES, FAILURES, uses=("connector_worker", WORKER.seam("worker"))),
    CONNECTOR.each(_BIND, FailedCopies.bind, FAILURES, rule=failures.failed_copies, when=ASSERTS_SUCCESS),
    *worker_rows(CONNECTOR, holds.holds_of, SAVES),
    CONNECTOR.each(
        "start_load_kv(...)",
        loads.after_zeroing,
        LOADS,
        uses=_OF_ZEROING,
        when=~BY_REQUEST & ZEROES_LOADED_BLOCKS,
    ),
    CONNECTOR.each(
        "get_block_ids_with_load_errors()", load_budget.add_failed_blocks, FAILURES, when=HAS_SYNC_LOADS
    ),
    *load_failures.rows(CONNECTOR, FAILURES, when=ASSERTS_SUCCESS),
    WORKER.used(FAILURES, uses=_OF_COPIES, when=ASSERTS_SUCCESS),
    WORKER.each(
        "prepare_store_kv(metadata)",
        holds.OffloadHolds.hold,
        SAVES,
        rule=holds.OffloadHolds,
        uses=("_unsubmitted_store_jobs", "handle_preemptions"),
    ),
    WORKER.each(
        "start_kv_transfers(metadata)",
        FailedSyncLoads.start,
        FAILURES,
        rule=FailedSyncLoads,
        uses=_OF_SYNC_LOADS,
        when=HAS_SYNC_LOADS,
    ),
    Target(f"{COMMON}:OffloadingWorkerMetadata", ASSERTS_SUCCESS & ~BY_REQUEST).wrap(
        "aggregate(other)", failures.merge_failures, FAILURES, uses=[WORKER.seam("_connector_worker_meta")]
    ),
)
