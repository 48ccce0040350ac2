"""What the package wraps of `MooncakeStoreConnector`, and in which order."""

from typing import Any

from kv_patches.connectors.mooncake_store import failures, releases, saves, steps
from kv_patches.engine.targets import SCHEDULER
from kv_patches.runtime import Forwarder, Row, Sign, Target, state_of
from kv_patches.transfer import load_failures, targets
from kv_patches.transfer.releases import lacks
from kv_patches.transfer.stores import gets, late_gets, lookups, nan_saves, rows
from kv_patches.transfer.stores.late_gets import LateFinishes
from kv_patches.transfer.stores.outages import StoreOutages
from kv_patches.transfer.stores.releases import JOB_SEAMS, STATE_PUTS
from kv_patches.transfer.stores.sending import QueuedSaves

STEPS, SAVES, FAILURES = steps.PATCH, saves.PATCH, failures.PATCH
_LOOK_UP, _PUT = "batch_is_exist(keys)", "batch_put_from_multi_buffers(keys, ...)"


def _own_client(worker: Any) -> list[Forwarder]:
    """Mooncake's client is compiled, so the worker gets a `Forwarder` in its place, which can be wrapped."""
    client = Forwarder(worker.store)
    for owner in releases.client_owners(worker):
        owner.store = client
    return [client]


def _client_of(worker: Target) -> Target:
    inside = worker, lambda each: state_of(each, _own_client)
    return Target("mooncake.store:MooncakeDistributedStore", inside=inside, is_foreign=True)


def _in_every_release(package: str, when: Sign) -> tuple[Row, ...]:
    """The rows that the connector also needs in its later package."""
    connector = Target(f"{package}.connector:{releases.NAME}", when)
    worker = Target(f"{package}.worker:MooncakeStoreWorker", when)
    receiver, client = Target(f"{package}.worker:{late_gets.THREAD}", when), _client_of(worker)
    puts = " | ".join(f"{package}.data:ReqMeta.{name}" for name in (*STATE_PUTS, "token_len_chunk"))
    build, doubts = "build_connector_meta(scheduler_output)", failures.doubtful_saves
    exists, late = ~lacks(releases.NAME), releases.SAVES_IN_GET_FINISHED
    return (
        nan_saves.row(connector, nan_saves.of_a_store, "get_finished(...)", when=exists & late),
        nan_saves.row(connector, nan_saves.of_a_store, when=exists & ~late),
        targets.in_scheduler(connector).each(
            build, failures.DoubtfulSaves.leave_out, FAILURES, rule=doubts, uses=[puts]
        ),
        *rows.for_sync_loads(connector, FAILURES),
        receiver.each("set_finished_request(req_id)", LateFinishes.finish, FAILURES, rule=LateFinishes),
        worker.used(FAILURES, uses=("store", "store_service | store")),
        client.each(_LOOK_UP, StoreOutages.look_up, FAILURES, rule=StoreOutages),
        client.each(_PUT, StoreOutages.put, FAILURES, rule=StoreOutages),
        client.each("batch_get_into_multi_buffers(...)", failures.get, FAILURES),
    )


_MODULE = releases.WORKER_MODULE
CONNECTOR = Target(f"{releases.STORE}.connector:{releases.NAME}")
STORE = targets.half_of(
    CONNECTOR, f"{releases.STORE}.scheduler:MooncakeStoreScheduler", "connector_scheduler"
)
WORKER = Target(releases.WORKER)
CLIENT = _client_of(WORKER)
_OWN_TABLES, _HIDES_FAILURES = ~releases.READS_CURRENT_TABLES, ~releases.REPORTS_EVERY_FAILURE
SENDER = Target(f"{_MODULE}:KVCacheStoreSendingThread", _OWN_TABLES)
RECEIVER = Target(f"{_MODULE}:{late_gets.THREAD}", _HIDES_FAILURES)
_PROGRESS = Target(SENDER.address, releases.RECORDS_PROGRESS)
_SHARED_KEYS = Target(WORKER.address, releases.SHARES_KEYS_ACROSS_RANKS)
_OF_LOADS = (
    *JOB_SEAMS,
    WORKER.seam("kv_recv_threads | kv_recv_thread"),
    WORKER.seam("token_dbs | block_size"),
    "ChunkedTokenDatabase.store_layout | ChunkedTokenDatabase.block_size",
    f"{releases.STORE}.data:LoadSpec.vllm_cached_tokens",
)

ROWS = (
    # The guard of the puts is outermost, so that it sees the lookups that fail in an outage.
    # STEPS needs it too: the scheduler's tables have the null block for KV that is gone.
    CLIENT.each(_LOOK_UP, saves.look_up, STEPS, SAVES, uses=[WORKER.seam("store")], when=_OWN_TABLES),
    CLIENT.each(_PUT, saves.put, STEPS, SAVES, when=_OWN_TABLES),
    *_in_every_release(releases.STORE, ~releases.WAS_RENAMED),
    *_in_every_release(releases.RENAMED, releases.WAS_RENAMED),
    # The scheduler's half.
    rows.for_whole_hits(STORE, steps.whole_hits, STEPS, releases.CUTS_WHOLE_HITS),
    SCHEDULER.used(STEPS, uses=["use_eagle"], when=releases.CUTS_WHOLE_HITS),
    *rows.for_steps(STORE, STEPS),
    Target(f"{_MODULE}:LookupKeyClient", ~releases.BOUNDS_LOOKUPS).wrap(
        "__init__(vllm_config)", lookups.connect, FAILURES, uses=["socket"]
    ),
    # A worker's saves.
    *rows.for_holds(CONNECTOR, WORKER, SENDER, SAVES),
    *rows.for_sending(SENDER, STEPS, SAVES),
    _PROGRESS.each("_record_saved(...)", QueuedSaves.unless_cancelled, SAVES, rule=QueuedSaves),
    # A worker's lookups and loads.
    _SHARED_KEYS.used(FAILURES, uses=("put_step", "dcp_size", "_kv_cache_groups | put_step")),
    _SHARED_KEYS.each("lookup(...)", failures.miss, FAILURES, only_if=failures.loads_wrongly),
    WORKER.each("lookup(...)", failures.look_up, FAILURES, when=_HIDES_FAILURES),
    WORKER.each("register_kv_caches(...)", failures.follow_loads, FAILURES, when=_HIDES_FAILURES),
    Target(_MODULE, _HIDES_FAILURES).used(FAILURES, uses=_OF_LOADS),
    RECEIVER.each("_handle_request(req_meta)", gets.ThreadLoads.handle, FAILURES, rule=gets.ThreadLoads),
    *load_failures.rows(CONNECTOR, FAILURES, when=_HIDES_FAILURES),
)
