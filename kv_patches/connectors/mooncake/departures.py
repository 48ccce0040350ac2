"""Tells a decode rank when a request that it is loading has ended, so that it can withdraw the pull."""

from collections.abc import Callable

from kv_patches.connectors.mooncake.protocols import PullMeta, PullMetas, VllmMooncakeStep, VllmMooncakeWorker
from kv_patches.engine.added_fields import FINISHED_REQUESTS
from kv_patches.engine.protocols import SchedulerOutput
from kv_patches.runtime import Inner


def tell_workers(inner: Inner[object], half: object, scheduler_output: SchedulerOutput) -> object:
    metadata = inner(scheduler_output)
    if scheduler_output.finished_req_ids:
        setattr(metadata, FINISHED_REQUESTS, list(scheduler_output.finished_req_ids))
    return metadata


class Departures:
    def __init__(self, worker: VllmMooncakeWorker) -> None:
        self._loop = worker.receiver_loop
        self._unfinished: PullMetas = {}
        """Only the thread of the steps changes it."""
        self.listeners: set[Callable[[], None]] = set()
        """They are called on the receiver loop. A load that has not been asked for yet wakes none."""

    def start_step(self, inner: Inner[None], metadata: VllmMooncakeStep) -> None:
        # First, since a load of this step may have the id of a request that has just ended.
        ended = [self._unfinished.pop(name, None) for name in getattr(metadata, FINISHED_REQUESTS, ())]
        if any(load and load.pull_tasks_count > 0 for load in ended):
            self._loop.call_soon_threadsafe(lambda: [listener() for listener in self.listeners])
        for loads in metadata.reqs_to_recv.values():
            self._unfinished |= {name: load for name, load in loads.items() if any(load.local_block_ids)}
        inner(metadata)

    def has_ended(self, request_id: str, load: PullMeta) -> bool:
        return self._unfinished.get(request_id) is not load
