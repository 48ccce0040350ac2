"""Symptom: when a Mooncake store fails or goes away, answers are wrong, a request hangs or the engine stalls.

Cause: a failed get is reported in part, or on 0.21 not at all. A load that raises is never reported.
The scheduler waits for each lookup without a limit.

Rules:
1. A load fails as a whole, as `stores.gets` says. One that has timed out keeps its blocks: `late_gets`.
2. A lookup that is late is a miss, and a store that has gone is left alone: `stores.lookups` and `outages`.
3. A step saves nothing that it computes from another connector's synchronous load, which may have failed.
   The request's next chunk saves it, if there is one.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors.mooncake_store import releases
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import VLLM, Forwarder, Hook, Message, Patch, Sign, logger, members, own_class, wrap
from kv_patches.scheduler.releases import leaf_connectors
from kv_patches.transfer import load_failures, saves
from kv_patches.transfer.stores import gets, late_gets, lookups, outages, sync_loads
from kv_patches.transfer.stores.engine import JOB_SEAMS, StoreJob

_WORKER, _THREAD = "MooncakeStoreWorker", "KVCacheStoreRecvingThread"
_STATE_PUTS = ("partial_tail_offloads", "boundary_puts")
"""A job's puts of Mamba states, beside those of its tokens."""


class _LoadingWorker(Protocol):
    block_size: int


class _ShardedWorker(Protocol):
    put_step: int
    _kv_cache_groups: list[Any]


def _start_threads(register: Callable[[], None], worker: _LoadingWorker) -> None:
    register()
    fields = vars(worker)
    sizes = [vars(each).get("store_layout", each).block_size for each in fields.get("token_dbs", [worker])]

    def note_failure(load: StoreJob) -> None:
        load_failures.report(worker, load.req_id, gets.blocks_of(load, sizes))

    for thread in filter(None, fields.get("kv_recv_threads") or [fields.get("kv_recv_thread")]):
        thread.store = Forwarder(thread.store)
        gets.watch(thread.store, "batch_get_into_multi_buffers", gets.any_negative)
        gets.follow(thread, note_failure)


def _look_up(look_up: Callable[..., object], worker: _LoadingWorker, *args: object) -> object:
    """An error would end the thread that answers the scheduler. A lookup of nothing gives a miss."""
    try:
        return look_up(*args)
    except Exception:
        logger.exception("kv-patches: a lookup in the store failed, and counts as a miss")
        return look_up(0, [])


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, _WORKER), "register_kv_caches", _start_threads)
    wrap(own_class(module, _WORKER), "lookup", _look_up)


def _check_keys(init: Callable[..., None], worker: _ShardedWorker, *args: object, **kwargs: object) -> None:
    """Ranks that share a KV head share their keys, and so would all load one rank's recurrent state."""
    init(*args, **kwargs)
    specs = (type(group.kv_cache_spec).__name__ for group in worker._kv_cache_groups)
    if worker.put_step > 1 and "MambaSpec" in specs:
        logger.warning(
            "kv-patches: nothing is loaded from the store. With more TP ranks than KV heads, this release "
            "stores the Mamba states of several ranks under one key."
        )
        wrap(worker, "lookup", lambda look_up, *args: look_up(0, []))


def _refuse_shared_states(module: ModuleType) -> None:
    wrap(own_class(module, _WORKER), "__init__", _check_keys)


def _follow_client(init: Callable[..., None], worker: object, *args: object, **kwargs: object) -> None:
    init(*args, **kwargs)
    client = Forwarder(vars(worker)["store"])
    outages.StoreOutages(client, "batch_is_exist", "batch_put_from_multi_buffers", outages.RPC_FAILED)
    late_gets.follow(client, "batch_get_into_multi_buffers")
    for owner in filter(None, (worker, vars(worker).get("store_service"))):
        vars(owner)["store"] = client


def _client_hook(module: str, when: Sign) -> Hook:
    def apply(imported: ModuleType) -> None:
        wrap(own_class(imported, _WORKER), "__init__", _follow_client)

    seams = (
        *members(_WORKER, "__init__(...)", "store"),
        f"{_WORKER}.store_service | {_WORKER}.store",
        f"{_THREAD}.set_finished_request(req_id)",
    )
    return Hook(module, apply, seams, when)


def _save_nothing(job: StoreJob, cause: sync_loads.LoadingStep) -> None:
    """The thread still gets the job, since the scheduler may hold blocks until it is reported."""
    saves.SKIPPED.record("a save of request %r rests on a load that may have failed", job.req_id)
    job.token_len_chunk = 0
    for name in _STATE_PUTS:
        if name in vars(job):
            vars(job)[name] = None


def _follow_loads(scheduler: Scheduler, connector: object) -> None:
    # The store's own loads are asynchronous.
    if len(leaf_connectors(scheduler.connector)) > 1:
        sync_loads.SyncLoads(scheduler, connector, _save_nothing, sync_loads.store_tables)


def _beside_sync_loads(connector: str, when: Sign) -> Hook:
    data = f"{connector.rpartition('.')[0]}.data:ReqMeta"
    fields = " | ".join(f"{data}.{name}" for name in (*_STATE_PUTS, "token_len_chunk"))
    return saves.scheduler_hook(connector, _follow_loads, (*sync_loads.SEAMS, fields), when)


PATCH = Patch(
    name="worker.store-failures",
    symptom="With MooncakeStoreConnector, a store that fails gives wrong tokens, a hang or a stalled engine",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.21"),
    not_needed=releases.ABSENT,
    hooks=(
        Hook(
            releases.WORKER_MODULE,
            _apply,
            (
                *JOB_SEAMS,
                *members(_WORKER, "register_kv_caches(...)", "lookup(...)"),
                *members(_THREAD, "_handle_request(req_meta)", "set_finished_request(req_id)", "store"),
                f"{_WORKER}.kv_recv_threads | {_WORKER}.kv_recv_thread",
                f"{_WORKER}.token_dbs | {_WORKER}.block_size",
                "ChunkedTokenDatabase.store_layout | ChunkedTokenDatabase.block_size",
                f"{releases.STORE}.data:LoadSpec.vllm_cached_tokens",
            ),
            ~releases.REPORTS_EVERY_FAILURE,
        ),
        Hook(
            releases.WORKER_MODULE,
            _refuse_shared_states,
            members(_WORKER, "__init__(...)", "put_step", "_kv_cache_groups"),
            releases.SHARES_KEYS_ACROSS_RANKS,
        ),
        lookups.hook(releases.WORKER_MODULE, when=~releases.BOUNDS_LOOKUPS),
        *load_failures.hooks(f"{releases.STORE}.connector", releases.NAME, ~releases.REPORTS_EVERY_FAILURE),
        _client_hook(releases.WORKER_MODULE, ~releases.WAS_RENAMED),
        _client_hook(releases.RENAMED_WORKER_MODULE, releases.WAS_RENAMED),
        _beside_sync_loads(releases.CONNECTOR, ~releases.WAS_RENAMED),
        _beside_sync_loads(releases.RENAMED_CONNECTOR, releases.WAS_RENAMED),
    ),
    needs=(*load_failures.NEEDS, "worker.store-steps"),
    connector=releases.NAME,
    cause="A load from the store failed, and the connector did not report all of it",
    messages=(
        "Failed to get ... Mooncake keys",
        "Failed to get Mooncake ...batch",
        Message(
            "Error in KVCacheStoreRecvingThread", cause="A load from the store raised, and was never reported"
        ),
    ),
)
