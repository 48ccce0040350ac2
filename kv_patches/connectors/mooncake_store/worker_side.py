"""Puts `PendingSaves` between a worker's sending thread and the store, and ahead of each step's writes."""

import copy
import queue
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Protocol, cast

from kv_patches.connectors.mooncake_store.engine import (
    ALLOCATED,
    CORRECTION,
    STORE,
    MooncakeStoreMetadata,
    StoreConnector,
    StoreJob,
)
from kv_patches.connectors.mooncake_store.pending import PendingSaves
from kv_patches.connectors.saves import SKIPPED, WAITS
from kv_patches.runtime import Hook, defines, logger, members, own_class, state_of, wrap

_WARN_EVERY = 10.0


class _MooncakeStore(Protocol):
    def batch_is_exist(self, keys: list[str]) -> list[int]: ...

    def batch_put_from_multi_buffers(
        self, keys: list[str], buffers: list[list[int]], sizes: list[list[int]], *args: object
    ) -> list[int]: ...


class _Addresses(Protocol):
    """The connector's `ChunkedTokenDatabase`."""

    kv_caches_base_addr: list[int]
    block_len: list[int]


class _SendingThread(Protocol):
    store: _MooncakeStore
    request_queue: "queue.Queue[StoreJob]"

    def delete_finished_stored_request(self, req_id: str) -> None: ...


class _StoreWorker(Protocol):
    kv_send_thread: _SendingThread | None


class GuardedStore:
    """The store as the sending thread sees it. The store's own class is compiled, and cannot be wrapped."""

    def __init__(self, thread: _SendingThread) -> None:
        self.saves = PendingSaves()
        self._thread, self._store, thread.store = thread, thread.store, self
        self._lookup_error = 0

    def __getattr__(self, name: str) -> object:
        return getattr(self._store, name)

    def batch_is_exist(self, keys: list[str]) -> list[int]:
        states = self._store.batch_is_exist(keys)
        self._lookup_error = max(states) if states and max(states) < 0 else 0
        return states

    def batch_put_from_multi_buffers(
        self,
        keys: list[str],
        buffers: list[list[int]],
        sizes: list[list[int]],
        *args: object,
        **kwargs: object,
    ) -> list[int]:
        if self._lookup_error:
            # The master does not answer. A put would only time out too, and a step might wait for it.
            return [self._lookup_error] * len(keys)
        # A key that is left out counts as saved, since a retry would find its KV gone as well.
        results = [0] * len(keys)
        with self.saves.reading(self._blocks(buffers)) as readable:
            if len(readable) < len(keys):
                SKIPPED.record("%d of %d blocks are not stored", len(keys) - len(readable), len(keys))
            if readable:
                kept = ([column[index] for index in readable] for column in (keys, buffers, sizes))
                put = cast(Callable[..., list[int]], self._store.batch_put_from_multi_buffers)
                for index, result in zip(readable, put(*kept, *args, **kwargs), strict=True):
                    results[index] = result
        return results

    def _blocks(self, buffers: Sequence[Sequence[int]]) -> list[int]:
        """Every cache group has the same addresses, and 0.21 has one group."""
        fields = vars(self._thread)
        cache: _Addresses = fields.get("token_database") or fields["token_databases"][0]
        return [(addresses[0] - cache.kv_caches_base_addr[0]) // cache.block_len[0] for addresses in buffers]


def _saves(thread: _SendingThread) -> PendingSaves:
    return state_of(thread, GuardedStore).saves


def _before_writes(worker: _StoreWorker, metadata: MooncakeStoreMetadata) -> None:
    """It may run several times in a step, until the step's own saves are queued."""
    if (thread := worker.kv_send_thread) is None:
        return
    saves = _saves(thread)
    if metadata.preempted_req_ids:
        saves.cancel(metadata.preempted_req_ids)
        for request_id in metadata.preempted_req_ids:
            thread.delete_finished_stored_request(request_id)
    # A scheduler without the patch names only the requests that it has preempted.
    allocated: list[int] | None = vars(metadata).get(ALLOCATED)
    if allocated:
        saves.give_out(allocated)
    if not saves.wait_for_put(allocated, timeout=0):
        WAITS.record("a step waits for a put that reads its blocks")
        while not saves.wait_for_put(allocated, _WARN_EVERY):
            logger.warning("kv-patches: a step still waits for a put to the Mooncake store to end")


def _handle_preemptions(
    handle: Callable[[MooncakeStoreMetadata], None],
    connector: StoreConnector,
    kv_connector_metadata: MooncakeStoreMetadata,
) -> None:
    _before_writes(cast(_StoreWorker, connector.connector_worker), kv_connector_metadata)
    handle(kv_connector_metadata)


def _get_finished(
    get_finished: Callable[[set[str], MooncakeStoreMetadata], object],
    worker: _StoreWorker,
    finished_req_ids: set[str],
    meta: MooncakeStoreMetadata,
) -> object:
    if meta.preempted_req_ids:
        # Stock forgets their saves only after it has queued the step's. That loses the save of a request
        # which resumes at once, and with it the report that frees the request.
        _before_writes(worker, meta)
        meta = copy.copy(meta)
        meta.preempted_req_ids = set()
    return get_finished(finished_req_ids, meta)


def _queue_save(add: Callable[[StoreJob], None], thread: _SendingThread, request: StoreJob) -> None:
    if correction := vars(request).get(CORRECTION):
        # On 0.21 the receiving thread may have the same object.
        request = copy.copy(request)
        request.token_len_chunk, request.block_ids = correction
    _saves(thread).add(request.req_id)
    add(request)


def _run_save(run: Callable[[StoreJob], None], thread: _SendingThread, req_meta: StoreJob) -> None:
    saves = _saves(thread)
    try:
        if saves.running.cancelled:
            thread.request_queue.task_done()
        else:
            run(req_meta)
    finally:
        saves.finish_running()


def _unless_cancelled(record: Callable[..., None], thread: _SendingThread, *args: object) -> None:
    """A save from before a preemption must not count as one of those after it."""
    saves = _saves(thread)
    with saves.lock:
        if not saves.running.cancelled:
            record(*args)


def _patch_connector(module: ModuleType) -> None:
    wrap(own_class(module, "MooncakeStoreConnector"), "handle_preemptions", _handle_preemptions)


def _patch_worker(module: ModuleType) -> None:
    thread = own_class(module, "KVCacheStoreSendingThread")
    wrap(own_class(module, "MooncakeStoreWorker"), "get_finished", _get_finished)
    wrap(thread, "add_request", _queue_save)
    wrap(thread, "_handle_request", _run_save)
    wrap(thread, "dec_stored_request", _unless_cancelled)


def _patch_progress(module: ModuleType) -> None:
    wrap(own_class(module, "KVCacheStoreSendingThread"), "_record_saved", _unless_cancelled)


_THREAD = "KVCacheStoreSendingThread"

HOOKS = (
    Hook(
        f"{STORE}.connector",
        _patch_connector,
        members("MooncakeStoreConnector", "handle_preemptions(kv_connector_metadata)", "connector_worker"),
    ),
    Hook(
        f"{STORE}.worker",
        _patch_worker,
        (
            *members("MooncakeStoreWorker", "get_finished(finished_req_ids, meta)", "kv_send_thread"),
            *members(
                _THREAD,
                "add_request(request)",
                "_handle_request(req_meta)",
                "dec_stored_request(req_id)",
                "delete_finished_stored_request(req_id)",
                "request_queue",
                "store",
            ),
            f"{_THREAD}.token_databases | {_THREAD}.token_database",
            *members(f"{STORE}.data:ChunkedTokenDatabase", "kv_caches_base_addr", "block_len"),
            f"{STORE}.data:MooncakeStoreConnectorMetadata.preempted_req_ids",
        ),
    ),
    Hook(
        f"{STORE}.worker",
        _patch_progress,
        (f"{_THREAD}._record_saved(req_id, token_len)",),
        when=defines(f"{STORE}.worker:{_THREAD}._saved_offset"),
    ),
)
