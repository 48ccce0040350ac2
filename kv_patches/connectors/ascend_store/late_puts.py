"""Holds back the puts of a save that `stores.sync_loads` doubts, until the scheduler knows that it is sound.

The save runs as usual, so the connector counts and reports it as ever. Only its calls of the backend's
`put` are kept. A later step brings the verdict, and makes those calls before it writes to any block.
A save whose blocks the pool has given out or reset in the meantime is dropped.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace

from kv_patches.engine import added_fields
from kv_patches.engine.protocols import Scheduler, SchedulerOutput
from kv_patches.runtime import Inner, logger, state_of
from kv_patches.transfer import saves
from kv_patches.transfer.stores import sync_loads
from kv_patches.transfer.stores.protocols import StoreConnector, StoreMetadata
from kv_patches.transfer.stores.releases import tables_of

_NUMBER = added_fields.DOUBTFUL_SAVE


class Verdicts(saves.Allocations):
    """The scheduler's side."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._steps = state_of(scheduler, sync_loads.LoadingSteps)
        self._doubtful: dict[int, tuple[set[int], sync_loads.LoadingStep]] = {}
        """Each waiting save's blocks, and the step that it depends on."""
        self._numbers = itertools.count()
        # The runner of a Mamba model writes to a step's new blocks before it binds the step's metadata.
        self._writes_early = bool(vars(scheduler)["needs_kv_cache_zeroing"])
        state_of(scheduler.kv_cache_manager.block_pool, of_pool).append(self)

    def tell_workers(self, build: Inner[StoreMetadata], scheduler_output: SchedulerOutput) -> StoreMetadata:
        given_out, verdicts = self.take(), {}
        for number, (blocks, cause) in list(self._doubtful.items()):
            is_reused = not blocks.isdisjoint(given_out)
            if is_reused or cause.is_sound is not None:
                verdicts[number] = bool(cause.is_sound) and not (is_reused and self._writes_early)
                del self._doubtful[number]
        metadata = build(scheduler_output)
        for job, cause in self._steps.doubtful(scheduler_output, metadata.requests, sync_loads.store_tables):
            setattr(job, _NUMBER, number := next(self._numbers))
            self._doubtful[number] = set().union(*tables_of(job)), cause
        if verdicts:
            setattr(metadata, added_fields.SOUND_SAVES, verdicts)
        return metadata


def may_doubt(connector: StoreConnector, scheduler: Scheduler) -> bool:
    store = connector.connector_scheduler
    return not (store.use_layerwise or (store.load_async and scheduler.connector is connector))


def verdicts(connector: StoreConnector, scheduler: Scheduler) -> Verdicts | None:
    return Verdicts(scheduler) if may_doubt(connector, scheduler) else None


def of_pool(pool: object) -> list[Verdicts]:
    return []


def cancel(reset: Inner[bool], pool: object) -> bool:
    """Cancels the waiting saves, since a sleep or new weights follow a reset and spoil their blocks."""
    for each in state_of(pool, of_pool):
        for number, (blocks, cause) in each._doubtful.items():
            each._doubtful[number] = blocks, replace(cause, is_sound=False)
    return reset()


class _LatePuts:
    """One save's puts on one worker, kept until the scheduler says whether their KV is right."""

    def __init__(self, job: object) -> None:
        self._lock = threading.Lock()
        self._kept: list[Callable[[], object]] = []
        self._is_sound: bool | None = None

    def put(self, call: Callable[[], object], count: int) -> object:
        with self._lock:
            if self._is_sound is None:
                self._kept.append(call)
        return call() if self._is_sound and call not in self._kept else [True] * count

    def settle(self, is_sound: bool) -> None:
        with self._lock:
            self._is_sound = is_sound
        if not is_sound:
            return saves.SKIPPED.record("a save was computed from a failed load, or its blocks are gone")
        try:
            for call in self._kept:
                call()
        except Exception:
            logger.exception("kv-patches: a save to the store failed")


_running: ContextVar[_LatePuts | None] = ContextVar("running", default=None)


class AwaitedVerdicts:
    """A worker's side."""

    def __init__(self, connector: StoreConnector) -> None:
        self._puts: dict[int, _LatePuts] = {}

    def bind(self, bind: Inner[None], connector_metadata: StoreMetadata) -> None:
        for number, is_sound in vars(connector_metadata).pop(added_fields.SOUND_SAVES, {}).items():
            if puts := self._puts.pop(number, None):
                puts.settle(is_sound)
        for job in connector_metadata.requests:
            if _NUMBER in vars(job):
                self._puts[vars(job)[_NUMBER]] = state_of(job, _LatePuts)
        bind(connector_metadata)


def run(inner: Inner[None], thread: object, req_meta: object) -> None:
    _running.set(state_of(req_meta, _LatePuts) if hasattr(req_meta, _NUMBER) else None)
    inner(req_meta)


def put(inner: Inner[object], backend: object, keys: list[str], *args: object, **kwargs: object) -> object:
    call, puts = functools.partial(inner, keys, *args, **kwargs), _running.get()
    return call() if puts is None else puts.put(call, len(keys))
