"""Symptom: when a Mooncake store fails or goes away, answers are wrong, a request hangs or the engine stalls.

Cause: a failed get is reported in part, or on 0.21 not at all. A load that raises is never reported.
The scheduler waits for each lookup without a limit.

Rules:
1. A load fails as a whole, as `stores.gets` says. One that has timed out keeps its blocks: `late_gets`.
2. A lookup that is late is a miss, and a store that has gone is left alone: `stores.lookups` and `outages`.
3. A step saves nothing that it computes from another connector's synchronous load, which may have failed.
   The request's next chunk saves it, if there is one.
"""

import functools
from typing import Any

from kv_patches.connectors.mooncake_store import releases
from kv_patches.engine.children import is_kind
from kv_patches.engine.protocols import Scheduler, SchedulerOutput
from kv_patches.runtime import VLLM, Inner, Message, Patch, logger, state_of
from kv_patches.transfer import load_failures, saves
from kv_patches.transfer.stores import gets, late_gets, sync_loads
from kv_patches.transfer.stores.protocols import Results, StoreJob, StoreMetadata, StoreWorker
from kv_patches.transfer.stores.releases import save_nothing


def follow_loads(register: Inner[None], worker: StoreWorker) -> None:
    register()
    sizes = releases.block_sizes(worker)

    def note_failure(load: StoreJob) -> None:
        load_failures.report(worker, load.req_id, gets.blocks_of(load, sizes))

    for thread in releases.receiving_threads(worker):
        state_of(thread, gets.ThreadLoads).note_failure = note_failure


def get(inner: Inner[Results], client: object, *columns: Any, **options: object) -> Results:
    ask = functools.partial(inner, **options)
    return gets.watch(lambda: late_gets.get(ask, columns), is_failure=lambda code: code < 0)


def look_up(inner: Inner[object], worker: StoreWorker, *args: object) -> object:
    """An error would end the thread that answers the scheduler. A lookup of nothing gives a miss."""
    try:
        return inner(*args)
    except Exception:
        logger.exception("kv-patches: a lookup in the store failed, and counts as a miss")
        return inner(0, [])


def loads_wrongly(worker: Any) -> bool:
    """Ranks that share a KV head take turns to put its blocks, though their states or DCP shards differ."""
    if worker.put_step == 1:
        return False
    if worker.dcp_size > 1:
        fault = "stores only a part of each DCP rank's blocks. vLLM 0.24 stores them all"
    elif any(is_kind(each.kv_cache_spec, "Mamba") for each in releases.cache_groups(worker)):
        fault = "stores the Mamba states of several ranks under one key. vLLM 0.27 keeps them apart"
    else:
        return False
    logger.warning(
        "kv-patches: nothing is loaded from the store. With more TP ranks than KV heads, this release %s.",
        fault,
    )
    return True


def miss(inner: Inner[object], worker: StoreWorker, *args: object) -> object:
    return inner(0, [])


class DoubtfulSaves:
    def __init__(self, scheduler: Scheduler) -> None:
        self._steps = state_of(scheduler, sync_loads.LoadingSteps)

    def leave_out(self, build: Inner[StoreMetadata], scheduler_output: SchedulerOutput) -> StoreMetadata:
        metadata = build(scheduler_output)
        for job, _ in self._steps.doubtful(scheduler_output, metadata.requests, sync_loads.store_tables):
            saves.SKIPPED.record("a save of request %r rests on a load that may have failed", job.req_id)
            save_nothing(job)
        return metadata


def doubtful_saves(connector: object, scheduler: Scheduler) -> DoubtfulSaves | None:
    """The store's own loads are asynchronous, so only another connector's can put a save in doubt."""
    return None if scheduler.connector is connector else DoubtfulSaves(scheduler)


PATCH = Patch(
    name="worker.store-failures",
    symptom="With MooncakeStoreConnector, a store that fails gives wrong tokens, a hang or a stalled engine",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.21"),
    not_needed=releases.ABSENT,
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
