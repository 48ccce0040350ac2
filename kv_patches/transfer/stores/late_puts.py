"""Holds back the puts of a save that `sync_loads` doubts, until the scheduler knows that it is sound.

The save runs as usual, so the connector counts and reports it as ever. Only its calls of the backend's
`put` are kept. A later step brings the verdict, and makes those calls before it writes to any block.
A save whose blocks the pool has given out or reset in the meantime is dropped. Where a put cannot be traced
to its request, all the saves of a step count as one.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from kv_patches.engine import added_fields
from kv_patches.engine.protocols import Scheduler, SchedulerOutput
from kv_patches.runtime import Inner, logger, state_of
from kv_patches.transfer import saves
from kv_patches.transfer.stores import sync_loads
from kv_patches.transfer.stores.protocols import StoreConnector, StoreMetadata, Tables
from kv_patches.transfer.stores.releases import tables_of

_NUMBER = added_fields.DOUBTFUL_SAVE
_Doubts = Iterator[tuple[object, set[int], sync_loads.LoadingStep]]
"""For each doubtful save: what carries its number, its blocks, and the step that it depends on."""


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
        for save, blocks, cause in self._doubts(scheduler_output, metadata):
            setattr(save, _NUMBER, number := next(self._numbers))
            self._doubtful[number] = blocks, cause
        if verdicts:
            setattr(metadata, added_fields.SOUND_SAVES, verdicts)
        return metadata

    def _doubts(self, step: SchedulerOutput, metadata: StoreMetadata) -> _Doubts:
        for job, cause in self._steps.doubtful(step, metadata.requests, sync_loads.store_tables):
            yield job, set().union(*tables_of(job)), cause


class StepVerdicts(Verdicts):
    """Gives one verdict for all the saves of a step. `saved_tables` is as for `LoadingSteps.doubtful`."""

    def __init__(self, scheduler: Scheduler, saved_tables: Callable[[Any], Tables]) -> None:
        super().__init__(scheduler)
        self._saved_tables = saved_tables

    def _doubts(self, step: SchedulerOutput, metadata: StoreMetadata) -> _Doubts:
        if list(self._steps.doubtful(step, metadata.requests, self._saved_tables)):
            tables = itertools.chain.from_iterable(map(self._saved_tables, metadata.requests))
            yield metadata, set().union(*tables), self._steps.in_flight[-1]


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
        for save in (connector_metadata, *connector_metadata.requests):
            if puts := puts_of(save):
                self._puts[vars(save)[_NUMBER]] = puts
        bind(connector_metadata)


def puts_of(save: object) -> _LatePuts | None:
    """Where the puts of a job, or of a step's metadata, are kept. None if it is not in doubt."""
    return state_of(save, _LatePuts) if hasattr(save, _NUMBER) else None


def follow(save: object) -> None:
    """Says whose puts this thread makes from now on."""
    _running.set(puts_of(save))


def run(inner: Inner[None], thread: object, req_meta: object) -> None:
    follow(req_meta)
    inner(req_meta)


def put(inner: Inner[object], backend: object, keys: list[str], *args: object, **kwargs: object) -> object:
    call, puts = functools.partial(inner, keys, *args, **kwargs), _running.get()
    return call() if puts is None else puts.put(call, len(keys))
