"""Puts `SaveHolds` between a worker's sending thread and the store, for saves that outlive their step.

1. A put leaves out each block that `SaveHolds` does not let it read. That is a later cache miss.
2. A preemption cancels the request's saves. They do not count as saves of the request once it has resumed.
3. Any other save is counted off once, however it ends, since a finished request waits for that.
"""

import bisect
import contextlib
import functools
import queue
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Protocol

from kv_patches.engine.protocols import Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import SaveHolds
from kv_patches.runtime import Hook, Sign, members, own_class, state_of, wrap
from kv_patches.transfer import saves
from kv_patches.transfer.stores.engine import StoreJob, StoreMetadata

THREAD = "KVCacheStoreSendingThread"
_COUNT_OFF = "dec_stored_request"

Addresses = Sequence[Sequence[int]]
"""For each key of a put, where its block lies in each of the cache's tensors."""


class _CacheLayout(Protocol):
    """The connector's `ChunkedTokenDatabase`."""

    kv_caches_base_addr: list[int]
    block_len: list[int]


class SendingThread(Protocol):
    request_queue: "queue.Queue[StoreJob]"

    def dec_stored_request(self, req_id: str) -> None: ...
    def delete_finished_stored_request(self, req_id: str) -> None: ...


class _SavingWorker(Protocol):
    kv_send_thread: SendingThread | None


class _SavingConnector(Protocol):
    connector_worker: _SavingWorker

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> object: ...


class QueuedSaves:
    """One sending thread's, which runs them in order."""

    def __init__(self, thread: SendingThread) -> None:
        self.holds = SaveHolds()
        self.is_counted_off = False
        self._thread = thread

    @property
    def is_cancelled(self) -> bool:
        return bool(self.holds.saves) and self.holds.saves[0].cancelled

    def put(
        self, put: Callable[..., object], keys: list[str], addresses: Addresses, sizes: Addresses
    ) -> dict[int, int]:
        """The store's result for each key that was not left out, by index, if it gives results."""
        saving = self.holds.saves
        everything = contextlib.nullcontext(list(range(len(keys))))
        with self.holds.reading(saving[0], self._blocks(addresses)) if saving else everything as readable:
            if len(readable) < len(keys):
                saves.SKIPPED.record("%d of %d blocks are not stored", len(keys) - len(readable), len(keys))
            columns: tuple[Sequence[object], ...] = (keys, addresses, sizes)
            results = readable and put(*([column[index] for index in readable] for column in columns))
        return dict(zip(readable, results, strict=True)) if isinstance(results, list) else {}

    def _blocks(self, addresses: Addresses) -> list[int]:
        """Every cache group has the same addresses. A key for a later PP stage starts in a later tensor."""
        fields = vars(self._thread)
        cache: _CacheLayout = fields.get("token_database") or fields["token_databases"][0]
        lengths = cache.block_len
        tensors = sorted(
            (base, lengths[i % len(lengths)]) for i, base in enumerate(cache.kv_caches_base_addr)
        )
        found = (
            tensors[bisect.bisect(tensors, each[0], key=lambda tensor: tensor[0]) - 1] for each in addresses
        )
        return [(each[0] - base) // length for each, (base, length) in zip(addresses, found, strict=True)]


def _queue(add: Callable[[StoreJob], None], thread: SendingThread, request: StoreJob) -> None:
    state_of(thread, QueuedSaves).holds.queue(request.req_id)
    add(request)


def _run(run: Callable[[StoreJob], None], thread: SendingThread, req_meta: StoreJob) -> None:
    queued = state_of(thread, QueuedSaves)
    if not queued.holds.saves:
        run(req_meta)  # The engines' own tests run a job that was never queued.
        return
    queued.is_counted_off = not hasattr(thread, _COUNT_OFF)
    try:
        if queued.is_cancelled:
            thread.request_queue.task_done()
        else:
            run(req_meta)
    except Exception:
        if not queued.is_counted_off:
            thread.dec_stored_request(req_meta.req_id)
        raise
    finally:
        queued.holds.end(queued.holds.saves[0])


def unless_cancelled(record: Callable[..., None], thread: SendingThread, *args: object) -> None:
    queued = state_of(thread, QueuedSaves)
    with queued.holds.lock:
        if not queued.is_cancelled:
            record(*args)


def _count_off(count_off: Callable[[str], None], thread: SendingThread, req_id: str) -> None:
    state_of(thread, QueuedSaves).is_counted_off = True
    unless_cancelled(count_off, thread, req_id)


def thread_hook(
    module: str, guard: Callable[[SendingThread], object], seams: tuple[str, ...], when: Sign
) -> Hook:
    """A hook that guards the sending thread's puts and counts its saves off. Patches may share it.

    `guard` sends a new thread's puts through its `QueuedSaves`.
    """

    def start(init: Callable[..., None], thread: SendingThread, *args: object, **kwargs: object) -> None:
        init(*args, **kwargs)
        guard(thread)

    @functools.cache
    def apply(imported: ModuleType) -> None:
        thread = own_class(imported, THREAD)
        wrap(thread, "__init__", start)
        wrap(thread, "add_request", _queue)
        wrap(thread, "_handle_request", _run)
        if hasattr(thread, _COUNT_OFF):
            wrap(thread, _COUNT_OFF, _count_off)

    own = (
        *members(THREAD, "__init__(...)", "add_request(request)", "_handle_request(req_meta)"),
        f"{THREAD}.request_queue",
        f"{THREAD}.{_COUNT_OFF}(req_id) | {THREAD}.finish_store_job",
        f"{THREAD}.token_databases | {THREAD}.token_database",
        *members("ChunkedTokenDatabase", "kv_caches_base_addr", "block_len"),
    )
    return Hook(module, apply, (*own, *seams), when)


def _holds_of(connector: _SavingConnector) -> SaveHolds | None:
    thread = connector.connector_worker.kv_send_thread
    return None if thread is None else state_of(thread, QueuedSaves).holds


def _cancel(
    bind: Callable[[StoreMetadata], None], connector: _SavingConnector, connector_metadata: StoreMetadata
) -> None:
    """Cancels preempted requests' saves before the step queues its own, which stock would cancel too."""
    metadata, thread = connector_metadata, connector.connector_worker.kv_send_thread
    if metadata.preempted_req_ids and thread is not None:
        holds = state_of(thread, QueuedSaves).holds
        holds.cancel(metadata.preempted_req_ids)
        for request_id in metadata.preempted_req_ids:
            thread.delete_finished_stored_request(request_id)
        metadata.preempted_req_ids = set()
        saves.before_writes(holds, metadata)
    bind(metadata)


def _start(scheduler: Scheduler, connector: _SavingConnector) -> None:
    given_out = saves.Allocations(scheduler.kv_cache_manager.block_pool)

    def name_blocks_and_preemptions(
        build: Callable[[SchedulerOutput], StoreMetadata], scheduler_output: SchedulerOutput
    ) -> StoreMetadata:
        metadata = build(scheduler_output)
        setattr(metadata, saves.GIVEN_OUT, given_out.take())
        metadata.preempted_req_ids = scheduler_output.preempted_req_ids or set()
        return metadata

    wrap(connector, "build_connector_meta", name_blocks_and_preemptions)


def step_hooks(connector: str, module: str, worker: str) -> tuple[Hook, ...]:
    """Hooks that cancel a preempted request's saves, and make a step wait for puts that read its blocks.

    They go with a `thread_hook` for `module`.
    """
    home, _, name = connector.partition(":")

    def apply(imported: ModuleType) -> None:
        wrap(own_class(imported, name), "bind_connector_metadata", _cancel)

    seams = (
        *members(name, "bind_connector_metadata(connector_metadata)", "connector_worker"),
        f"{worker}.kv_send_thread",
        f"{module}:{THREAD}.delete_finished_stored_request(req_id)",
    )
    return (
        saves.scheduler_hook(connector, _start, ()),
        *saves.worker_hooks(connector, _holds_of),
        Hook(home, apply, seams),
    )
