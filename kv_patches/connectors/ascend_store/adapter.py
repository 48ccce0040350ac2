"""What the package wraps of `AscendStoreConnector`, and in which order."""

from kv_patches.connectors.ascend_store import failures, layers, layerwise, loads, releases, saves, steps
from kv_patches.connectors.ascend_store.layers import LayerLoads, LayerSaves
from kv_patches.connectors.ascend_store.loads import UnreportedLoads
from kv_patches.engine.addresses import REQUEST
from kv_patches.runtime import Target
from kv_patches.transfer import load_failures, targets
from kv_patches.transfer.stores import gets, late_gets, late_puts, lookups, nan_saves, rows
from kv_patches.transfer.stores.late_gets import LateFinishes
from kv_patches.transfer.stores.releases import JOB_SEAMS, moves_layers

STEPS, SAVES, LOADS, FAILURES = steps.PATCH, saves.PATCH, loads.PATCH, failures.PATCH
_SAVES_LATE = ~releases.WAITS_FOR_SAVES
_BUILD = "build_connector_meta(scheduler_output)"

CONNECTOR = Target(releases.CONNECTOR)
MULTI = Target(f"{releases.TRANSFER}.ascend_multi_connector:AscendMultiConnector")
BESIDE_LAYERWISE = Target(releases.CONNECTOR, inside=(MULTI, layerwise.stores_beside_it))
STORE = targets.half_of(CONNECTOR, releases.SCHEDULER, "connector_scheduler")
WORKER = Target(releases.WORKER)
BACKEND = Target(releases.BACKEND, inside=(WORKER, lambda worker: [worker.m_store]))
SENDER = Target(f"{releases.THREADS_MODULE}:KVCacheStoreSendingThread")
RECEIVER = Target(f"{releases.THREADS_MODULE}:{late_gets.THREAD}")
LAYER_SENDER = Target(releases.KEY_LAYER_SENDER, releases.KEYS_LAYERS)

_OF_LAYERWISE = (
    MULTI.seam("_connectors"),
    f"{releases.TRANSFER}.kv_p2p.mooncake_layerwise_connector:MooncakeLayerwiseConnector",
    f"{REQUEST}.kv_transfer_params",
)
_OF_LOADS = (
    *("m_store", "load_async", "use_layerwise", "kv_recv_thread", "shared_pool | use_layerwise"),
    "_get_effective_group_block_size(group_id) | grouped_block_size | block_size",
    f"_invalid_block_ids | {releases.BACKEND}.store",
    BACKEND.seam("set_device()"),
)
_OF_REPORTS = ("_loading_req_ids", f"{releases.SCHEDULER_MODULE}:AscendConnectorMetadata.loading_req_ids")

ROWS = (
    # The connector in a scheduler. A save gets its verdict's number after every other rule has planned it.
    BESIDE_LAYERWISE.each(
        "get_num_new_matched_tokens(request, ...)", layerwise.match, layerwise.PATCH, uses=_OF_LAYERWISE
    ),
    STORE.used(FAILURES, uses=("use_layerwise", "load_async")),
    *rows.for_verdicts(CONNECTOR, FAILURES, failures.verdicts),
    # Its half there. The releases that follow the scheduler still need the rule for whole hits.
    rows.for_whole_hits(STORE, steps.whole_hits, STEPS, ~releases.KNOWS_READMISSION),
    rows.for_whole_hits(STORE, steps.whole_hits, FAILURES, releases.KNOWS_READMISSION),
    STORE.each(
        _BUILD, steps.LastSaves.build, STEPS, rule=steps.last_saves, when=releases.WAITS_ONLY_FOR_RELEASES
    ),
    *rows.for_steps(STORE, STEPS),
    STORE.each(
        "update_state_after_alloc(request, blocks, num_external_tokens)",
        UnreportedLoads.admit,
        LOADS,
        rule=UnreportedLoads,
    ),
    STORE.each(_BUILD, UnreportedLoads.build, LOADS, rule=UnreportedLoads, uses=_OF_REPORTS),
    STORE.each(
        "update_connector_output(connector_output)", UnreportedLoads.take_reports, LOADS, rule=UnreportedLoads
    ),
    *(
        STORE.each(f"{name}(request, ...)", loads.hold_nothing, LOADS, when=releases.FILTERS_SAVES)
        for name in ("request_finished", "request_finished_all_groups")
    ),
    Target(f"{releases.SCHEDULER_MODULE}:LookupKeyClient", ~releases.BOUNDS_LOOKUPS).wrap(
        "__init__(vllm_config)", lookups.connect, FAILURES, uses=["socket"]
    ),
    # A worker's saves. STEPS needs their guard too, since the scheduler's tables have the null block.
    CONNECTOR.each(
        "bind_connector_metadata(connector_metadata)",
        late_puts.AwaitedVerdicts.bind,
        FAILURES,
        rule=late_puts.AwaitedVerdicts,
    ),
    nan_saves.row(CONNECTOR, nan_saves.of_a_store),
    *rows.for_holds(CONNECTOR, WORKER, SENDER, SAVES),
    SENDER.each("_handle_request(req_meta)", late_puts.run, FAILURES),
    *rows.for_sending(Target(SENDER.address, _SAVES_LATE), STEPS, SAVES),
    SENDER.each("_skip_null_blocks(...)", steps.skip_null_blocks, STEPS, when=releases.CAN_SKIP_NULL_BLOCKS),
    # A put that is kept for later has already left out the blocks that it may not read.
    BACKEND.each("put(keys, ...)", saves.put, STEPS, SAVES, uses=[WORKER.seam("m_store")], when=_SAVES_LATE),
    BACKEND.each("put(keys, ...)", failures.BackendOutages.put, FAILURES, rule=failures.backend_outages),
    BACKEND.each("put(keys, ...)", late_puts.put, FAILURES),
    LAYER_SENDER.each("add_request(...)", LayerSaves.queue, FAILURES, rule=LayerSaves, uses=["m_store"]),
    LAYER_SENDER.each("_handle_request(...)", LayerSaves.run, FAILURES, rule=LayerSaves),
    # A worker's lookups and loads.
    BACKEND.each("get(...)", LayerLoads.get, FAILURES, rule=layers.loads_of, when=releases.KEYS_LAYERS),
    WORKER.each(
        "start_load_kv(metadata)", layers.start, FAILURES, only_if=moves_layers, when=releases.KEYS_LAYERS
    ),
    BACKEND.each("exists(keys)", failures.BackendOutages.look_up, FAILURES, rule=failures.backend_outages),
    BACKEND.each("get(...)", failures.get, FAILURES),
    BACKEND.each("get(...)", failures.with_results, FAILURES, when=releases.HIDES_RESULTS),
    WORKER.each("register_kv_caches(...)", failures.follow_loads, FAILURES, uses=_OF_LOADS),
    WORKER.each("start_load_kv(metadata)", failures.load_one_by_one, FAILURES),
    Target(releases.WORKER_MODULE).used(FAILURES, uses=JOB_SEAMS),
    RECEIVER.each("_handle_request(req_meta)", gets.ThreadLoads.handle, FAILURES, rule=gets.ThreadLoads),
    RECEIVER.each("set_finished_request(req_id)", LateFinishes.finish, FAILURES, rule=LateFinishes),
    RECEIVER.each(
        "_finish_failed_receives(...)",
        LateFinishes.finish,
        FAILURES,
        rule=LateFinishes,
        when=releases.FAILS_HYBRID_LOADS,
    ),
    *load_failures.rows(CONNECTOR, FAILURES, when=~releases.HEARS_OF_FAILED_GETS),
)
