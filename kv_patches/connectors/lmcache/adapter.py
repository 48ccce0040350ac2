"""What the package wraps of LMCache's connectors, and in which order."""

from functools import partial

from kv_patches.connectors.lmcache import failed_loads, keys, multiprocess, nan_saves, releases
from kv_patches.connectors.lmcache.multiprocess import PATCH, LMCacheHolds, LMCacheRequests
from kv_patches.engine.addresses import CONNECTORS, MANAGER
from kv_patches.engine.targets import LEAF_CONNECTOR, SCHEDULER
from kv_patches.runtime import Row, Target, members, state_of
from kv_patches.scheduler.failed_loads import PATCH as FAILED_LOADS
from kv_patches.scheduler.releases import WINDOW_SEAMS
from kv_patches.transfer import cache_hits, cache_keys, saves, targets
from kv_patches.transfer.stores.late_puts import AwaitedVerdicts
from kv_patches.transfer.stores.nan_saves import row as nan_row
from kv_patches.transfer.stores.rows import for_sync_loads, for_verdicts

_OF_CONNECTOR = (
    *("request_trackers", "scheduler_adapter", "vllm_block_size", "worker_adapter"),
    *("_get_or_create_request_tracker(request)", "_get_connector_metadata()"),
)
_OF_MODULE = (
    *members("LMCacheMPRequestTracker", "state", "allocated_block_ids", "num_stored_blocks"),
    *members("LMCacheMPRequestTracker", "num_vllm_hit_blocks", "num_lmcache_hit_blocks"),
    *members("LMCacheMPRequestMetadata", "request_id", "direction", "op"),
    *("LMCacheMPRequestState.PREFETCHING", "LMCacheMPConnectorMetadata.requests"),
    *members(MANAGER, "get_blocks(request_id)", "get_block_ids(request_id)", "empty_kv_cache_blocks"),
)


def _for_vllms_own(connector: Target) -> tuple[Row, ...]:
    leaf = targets.in_scheduler(connector)
    adapter = Target(
        "lmcache:LMCacheMPSchedulerAdapter",
        inside=(leaf, lambda each: [each.scheduler_adapter]),
        is_foreign=True,
    )
    rules = {
        "get_num_new_matched_tokens(request, num_computed_tokens)": LMCacheRequests.offer,
        "update_state_after_alloc(request, blocks, num_external_tokens)": LMCacheRequests.admit,
        "request_finished(request, ...)": LMCacheRequests.finish,
        "build_connector_meta(scheduler_output)": LMCacheRequests.build,
    }
    return (
        connector.used(PATCH, uses=_OF_CONNECTOR),
        saves.sessions_row(connector, PATCH),
        *saves.allocation_rows(connector, PATCH),
        *(leaf.each(seam, rule, PATCH, rule=LMCacheRequests) for seam, rule in rules.items()),  # type: ignore[arg-type]
        *for_sync_loads(connector, PATCH),
        adapter.each(
            "free_lookup_locks(...)", LMCacheRequests.free_under_salt, PATCH, rule=multiprocess.salted_locks
        ),
        *saves.worker_rows(connector, lambda each: state_of(each, LMCacheHolds), PATCH),
        nan_row(connector, nan_saves.of_the_server, when=~releases.IS_THE_PACKAGES),
        connector.each("wait_for_save()", LMCacheHolds.hold, PATCH, rule=LMCacheHolds),
    )


_IN_PROCESS = Target(f"{CONNECTORS}.lmcache_connector:LMCacheConnectorV1")
_blending = partial(LEAF_CONNECTOR.each, rule=keys.blending)

ROWS = (
    SCHEDULER.used(PATCH, uses=(*cache_hits.SEAMS, *WINDOW_SEAMS)),
    Target(releases.MODULE).used(PATCH, uses=_OF_MODULE),
    *_for_vllms_own(Target(f"{releases.MODULE}:LMCacheMPConnector", ~releases.IS_FALLBACK)),
    *_for_vllms_own(Target(f"{releases.MODULE}:LMCacheMPConnectorUpstream", releases.IS_FALLBACK)),
    nan_row(_IN_PROCESS, nan_saves.in_process),
    *for_verdicts(_IN_PROCESS, FAILED_LOADS, failed_loads.verdicts),
    _IN_PROCESS.each(
        "bind_connector_metadata(connector_metadata)",
        AwaitedVerdicts.bind,
        FAILED_LOADS,
        rule=AwaitedVerdicts,
    ),
    _IN_PROCESS.each("wait_for_save()", failed_loads.save, FAILED_LOADS, uses=["_get_connector_metadata()"]),
    _IN_PROCESS.each(
        "start_load_kv(...)", failed_loads.check_layers, FAILED_LOADS, only_if=releases.can_check_layers
    ),
    _IN_PROCESS.each(
        "save_kv_layer(...)", failed_loads.save_layer, FAILED_LOADS, only_if=releases.moves_layers
    ),
    # Innermost, so that the rules above see the scheduler's own requests.
    *cache_keys.rows(keys.own_keys, keys.PATCH),
    _blending("get_num_new_matched_tokens(request, ...)", keys.Blending.match, keys.PATCH),
    _blending("build_connector_meta(scheduler_output)", keys.Blending.build, keys.PATCH),
)
