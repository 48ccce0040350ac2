"""Symptom: when vllm-ascend's store fails or goes away, answers are wrong, loads hang or the engine stalls.

Cause: a failed get is only logged for a model with several cache groups, and in the first releases for
any. A step whose load has failed still saves what it computes from that load. A load that raises ends the
receiving thread. The scheduler waits for each lookup without a limit.

Rules:
1. A load fails as a whole, as `stores.gets` says. One that has timed out keeps its blocks: `late_gets`.
2. A lookup that is late is a miss, and a store that has gone is left alone: `stores.lookups` and `outages`.
3. What is computed from a synchronous load is stored only once the load is known to have succeeded on
   every rank, as `stores.late_puts` says.
4. A load brings all that its request reads. Before 0.35, `steps` has that rule.
5. With `use_layerwise`, `layers` applies rules 1 and 3.
"""

import copy
import functools
import sys
from typing import Any

from kv_patches.connectors.ascend_store import releases
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import ASCEND, Forwarder, Inner, Message, Patch, state_of
from kv_patches.runtime.build import Build
from kv_patches.transfer import load_failures
from kv_patches.transfer.stores import gets, late_gets, late_puts, outages, sync_loads
from kv_patches.transfer.stores.protocols import Results, StoreConnector, StoreJob, StoreMetadata


class BackendOutages(outages.StoreOutages):
    FAILED_PUT = False


def backend_outages(backend: object, worker: object) -> BackendOutages | None:
    return BackendOutages(backend, worker) if releases.moves_whole_blocks(worker) else None


def verdicts(connector: StoreConnector, scheduler: Scheduler) -> late_puts.Verdicts | None:
    store = connector.connector_scheduler
    if store.use_layerwise:
        has_puts = releases.KEYS_LAYERS.holds(Build.installed())
        return late_puts.StepVerdicts(scheduler, sync_loads.store_tables) if has_puts else None
    return None if store.load_async and scheduler.connector is connector else late_puts.Verdicts(scheduler)


def note_failure(worker: Any, load: StoreJob) -> None:
    tables = gets.blocks_of(load, releases.block_sizes(worker))
    if not releases.lists_failed_blocks(worker):
        load_failures.report(worker, load.req_id, tables)
        return
    # By its blocks on every release, since only a request that waits for its load can fail by name.
    with worker._invalid_block_ids_lock:
        worker._invalid_block_ids |= set().union(*tables) - {load_failures.NULL_BLOCK}


def follow_loads(register: Inner[None], worker: Any) -> None:
    register()
    if releases.moves_whole_blocks(worker) and worker.load_async and worker.kv_recv_thread is not None:
        state_of(worker.kv_recv_thread, gets.ThreadLoads).note_failure = functools.partial(
            note_failure, worker
        )


def load_one_by_one(start: Inner[None], worker: Any, metadata: StoreMetadata) -> None:
    """Runs each synchronous load alone, so that a failed get shows whose it is."""
    loads = [job for job in metadata.requests if job.load_spec and job.load_spec.can_load]
    if worker.load_async or not (loads and releases.moves_whole_blocks(worker)):
        start(metadata)
        return
    if releases.zeroes_new_blocks(worker):
        # The zeroing is on the model's stream, and could otherwise land on top of the load.
        sys.modules["torch"].npu.current_stream().synchronize()
    for load in loads:
        alone = copy.copy(metadata)
        alone.requests = [load]
        gets.run(functools.partial(start, alone), load.req_id, functools.partial(note_failure, worker, load))


def get(inner: Inner[Results], backend: Any, *columns: Any, **options: object) -> Results:
    ask = functools.partial(inner, **options)
    if gets.on_failure.get() is None:
        return ask(*columns)
    return gets.watch(lambda: late_gets.get(ask, columns, backend.set_device), is_failure=bool)


class _RecordingClient(Forwarder):
    """Stands for a backend's client, and keeps a code for each key that it gets: 0 for a success."""

    _target: Any
    codes: list[int]

    def batch_get_into_multi_buffers(self, *args: object) -> object:
        """Mooncake's gives the size of each value, or a negative code."""
        results = self._target.batch_get_into_multi_buffers(*args)
        self.codes += [min(0, result) for result in results]
        return results

    def batch_get_into_layers(self, *args: object) -> object:
        """MemCache's gives the codes."""
        self.codes += (results := self._target.batch_get_into_layers(*args))
        return results

    def mget_h2d(self, keys: list[str], *args: object) -> object:
        """Yuanrong's gives the keys that failed."""
        failed = self._target.mget_h2d(keys, *args)
        self.codes += map(set(failed).__contains__, keys)
        return failed


def with_results(inner: Inner[Results], backend: object, keys: list[str], *spans: object) -> Results:
    """Gives a get's codes for a backend that only logs them. One with no client yet has got nothing."""
    fields, name = vars(backend), releases.client_name(backend)
    if name is None:
        return inner(keys, *spans)
    if not isinstance(client := fields[name], _RecordingClient):
        client = fields[name] = _RecordingClient(client)
    client.codes = []
    results = inner(keys, *spans)
    return client.codes if results is None and len(client.codes) == len(keys) else results


PATCH = Patch(
    name="worker.ascend-store-failures",
    symptom="With AscendStoreConnector, a store that fails gives wrong tokens, a hang or a stalled engine",
    upstream=(),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(),
    not_needed={},
    needs=(*load_failures.NEEDS, "worker.ascend-store-steps"),
    connector=releases.NAME,
    cause="A load from the store failed, and the request went on with the blocks as they were",
    messages=(
        "KV load failed for hybrid request",
        "Failed to get key",
        Message(
            "Error in KVCacheTransferThread", cause="A transfer of the store raised, and was never reported"
        ),
    ),
)
