"""Puts `SaveHolds` between a worker's sending thread and the store, for saves that outlive their step.

1. A put leaves out each block that `SaveHolds` does not let it read. That is a later cache miss.
2. A preemption cancels the request's saves. They do not count as saves of the request once it has resumed.
3. Any other save is counted off once, however it ends, since a finished request waits for that.
"""

import bisect
from collections.abc import Sequence
from contextvars import ContextVar

from kv_patches.engine.protocols import SchedulerOutput
from kv_patches.ranks.save_holds import SaveHolds
from kv_patches.runtime import Inner, state_of
from kv_patches.transfer import saves
from kv_patches.transfer.stores import releases
from kv_patches.transfer.stores.protocols import StoreConnector, StoreJob, StoreMetadata, TransferThread

Addresses = Sequence[Sequence[int]]
"""For each key of a put, where its block lies in each of the cache's tensors."""
running: ContextVar["QueuedSaves | None"] = ContextVar("running", default=None)
"""Set while a sending thread runs a save, so that the rules on the store's client find it."""


class QueuedSaves:
    """The saves of one sending thread, which runs them in order."""

    def __init__(self, thread: TransferThread) -> None:
        self.holds = SaveHolds()
        self.lookup_error = 0
        """The code with which the thread's last lookup failed for every key."""
        self._thread, self._is_counted_off = thread, False

    def queue(self, add: Inner[None], request: StoreJob) -> None:
        self.holds.queue(request.req_id)
        add(request)

    def run(self, run: Inner[None], req_meta: StoreJob) -> None:
        token = running.set(self)
        self._is_counted_off = not releases.counts_saves(self._thread)
        try:
            if self.holds.saves[0].cancelled:
                self._thread.request_queue.task_done()
            else:
                run(req_meta)
        except Exception:
            if not self._is_counted_off:
                self._thread.dec_stored_request(req_meta.req_id)
            raise
        finally:
            self.holds.end(self.holds.saves[0])
            running.reset(token)

    def count_off(self, count_off: Inner[None]) -> None:
        self._is_counted_off = True
        self.unless_cancelled(count_off)

    def unless_cancelled(self, record: Inner[None]) -> None:
        with self.holds.lock:
            if not any(save.cancelled for save in self.holds.saves[:1]):
                record()

    def put(self, put: Inner[object], keys: list[str], places: Addresses, sizes: Addresses) -> dict[int, int]:
        """The store's result for each key that was not left out, by index, if it gives results."""
        with self.holds.reading(self.holds.saves[0], self._blocks(places)) as readable:
            if len(readable) < len(keys):
                saves.SKIPPED.record("%d of %d blocks are not stored", len(keys) - len(readable), len(keys))
            columns: tuple[Sequence[object], ...] = (keys, places, sizes)
            results = readable and put(*([column[index] for index in readable] for column in columns))
        return dict(zip(readable, results, strict=True)) if isinstance(results, list) else {}

    def _blocks(self, places: Addresses) -> list[int]:
        """The block at each place. A key for a later PP stage starts in a later tensor."""
        cache = releases.cache_layout(self._thread)
        lengths, bases = cache.block_len, cache.kv_caches_base_addr
        tensors = sorted((base, lengths[index % len(lengths)]) for index, base in enumerate(bases))
        found = (
            tensors[bisect.bisect(tensors, each[0], key=lambda tensor: tensor[0]) - 1] for each in places
        )
        return [(each[0] - base) // length for each, (base, length) in zip(places, found, strict=True)]


def holds_of(connector: StoreConnector) -> SaveHolds | None:
    thread = connector.connector_worker.kv_send_thread
    return None if thread is None else state_of(thread, QueuedSaves).holds


def cancel(bind: Inner[None], connector: StoreConnector, connector_metadata: StoreMetadata) -> None:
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


def name_preemptions(build: Inner[StoreMetadata], _: object, scheduler_output: SchedulerOutput) -> object:
    """Tells the workers of every preemption, also one that `steps.py` has hidden from the connector."""
    metadata = build(scheduler_output)
    metadata.preempted_req_ids = scheduler_output.preempted_req_ids or set()
    return metadata
