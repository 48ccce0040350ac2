"""Symptom: when vllm-ascend's store fails or goes away, answers are wrong, loads hang or the engine stalls.

Cause: a failed get is only logged for a model with several cache groups, and in the first releases for
any. A step whose load has failed still saves what it computes from that load. A load that raises ends the
receiving thread. The scheduler waits for each lookup without a limit.

Rules:
1. A load fails as a whole, as `stores.gets` says. One that has timed out keeps its blocks: `late_gets`.
2. A lookup that is late is a miss, and a store that has gone is left alone: `stores.lookups` and `outages`.
3. What is computed from a synchronous load is stored only once the load is known to have succeeded on
   every rank, as `late_puts` says.
4. A load brings all that its request reads. Before 0.35, `steps` has that rule.
"""

import copy
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors.ascend_store import late_puts, releases, steps
from kv_patches.runtime import (
    ASCEND,
    Forwarder,
    Hook,
    Message,
    Patch,
    logger,
    members,
    own_class,
    release,
    state_of,
    wrap,
)
from kv_patches.scheduler.releases import expects
from kv_patches.transfer import load_failures
from kv_patches.transfer.stores import gets, late_gets, lookups, outages
from kv_patches.transfer.stores.engine import JOB_SEAMS, StoreJob, StoreMetadata

_WORKER, _THREAD = "KVPoolWorker", "KVCacheStoreRecvingThread"
_CLIENTS = {"batch_get_into_multi_buffers": gets.any_negative, "batch_get_into_layers": gets.any_but_zero}
"""The gets of Mooncake and of MemCache."""


class _PoolWorker(Protocol):
    m_store: Any
    kv_recv_thread: gets.LoadingThread | None
    use_layerwise: bool
    load_async: bool
    block_size: int


def _block_sizes(worker: _PoolWorker) -> list[int]:
    """The tokens in a block of each cache group. A compressed group's tensors have fewer rows."""
    sizes: list[int] = vars(worker).get("grouped_block_size", [worker.block_size])
    effective = getattr(worker, "_get_effective_group_block_size", sizes.__getitem__)
    return [effective(group) for group in range(len(sizes))]


class _PoolLoads:
    def __init__(self, worker: _PoolWorker) -> None:
        self._worker = worker

    def note_failure(self, load: StoreJob) -> None:
        worker, fields = self._worker, vars(self._worker)
        tables = gets.blocks_of(load, _block_sizes(worker))
        if "_invalid_block_ids" not in fields:
            load_failures.report(worker, load.req_id, tables)
            return
        # By its blocks on every release, since only a request that waits for its load can fail by name.
        with fields["_invalid_block_ids_lock"]:
            fields["_invalid_block_ids"] |= set().union(*tables) - {load_failures.NULL_BLOCK}

    def load_now(self, start: Callable[[StoreMetadata], None], metadata: StoreMetadata) -> None:
        loads = [job for job in metadata.requests if job.load_spec and job.load_spec.can_load]
        for load in loads:
            self._load_alone(start, metadata, load)
        if not loads:
            start(metadata)

    def _load_alone(
        self, start: Callable[[StoreMetadata], None], metadata: StoreMetadata, load: StoreJob
    ) -> None:
        alone = copy.copy(metadata)
        alone.requests = [load]
        gets.run(lambda: start(alone), load.req_id, lambda: self.note_failure(load))


def _watch_gets(worker: _PoolWorker) -> None:
    backend, set_device = vars(worker.m_store), worker.m_store.set_device
    if "_invalid_block_ids" in vars(worker):
        late_gets.follow(worker.m_store, "get", set_device)
        gets.watch(worker.m_store, "get", gets.any_but_zero)
    # In the first releases the backend keeps its client's results to itself.
    elif names := [name for name in _CLIENTS if hasattr(backend.get("store"), name)]:
        backend["store"] = Forwarder(backend["store"])
        late_gets.follow(backend["store"], names[0], set_device)
        gets.watch(backend["store"], names[0], _CLIENTS[names[0]])
    else:
        logger.warning("kv-patches: %s does not say when a load fails", type(worker.m_store).__name__)


def _moves_whole_blocks(worker: _PoolWorker) -> bool:
    return not worker.use_layerwise and vars(worker).get("shared_pool") is None


def _start(register: Callable[[], None], worker: _PoolWorker) -> None:
    if _moves_whole_blocks(worker):
        outages.StoreOutages(worker.m_store, "exists", "put", failed_put=False)
    register()
    if not _moves_whole_blocks(worker):
        return
    _watch_gets(worker)
    if not worker.load_async:
        wrap(worker, "start_load_kv", state_of(worker, _PoolLoads).load_now)
    elif worker.kv_recv_thread is not None:
        gets.follow(worker.kv_recv_thread, state_of(worker, _PoolLoads).note_failure)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, _WORKER), "register_kv_caches", _start)


PATCH = Patch(
    name="worker.ascend-store-failures",
    symptom="With AscendStoreConnector, a store that fails gives wrong tokens, a hang or a stalled engine",
    upstream=(),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(),
    not_needed={},
    hooks=(
        Hook(
            releases.WORKER_MODULE,
            _apply,
            (
                *JOB_SEAMS,
                *members(_WORKER, "register_kv_caches(...)", "start_load_kv(metadata)", "m_store"),
                *members(_WORKER, "load_async", "use_layerwise"),
                f"{_WORKER}.shared_pool | {_WORKER}.use_layerwise",
                f"{_WORKER}._get_effective_group_block_size(group_id) | {_WORKER}.grouped_block_size"
                f" | {_WORKER}.block_size",
                f"{_WORKER}._invalid_block_ids | {releases.BACKEND}.store",
                *members(releases.BACKEND, "get(...)", "exists(keys)", "put(keys, ...)", "set_device()"),
                f"{_WORKER}.kv_recv_thread",
                *members(_THREAD, "_handle_request(req_meta)", "set_finished_request(req_id)"),
            ),
        ),
        expects(f"{releases.WORKER_MODULE}:{_THREAD}._finish_failed_receives", release(ASCEND, ">=0.35")),
        *late_puts.HOOKS,
        steps.WHOLE_HITS,
        lookups.hook(releases.SCHEDULER_MODULE, when=~releases.BOUNDS_LOOKUPS),
        *load_failures.hooks(releases.CONNECTOR_MODULE, releases.NAME, when=~releases.HEARS_OF_FAILED_GETS),
    ),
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
