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
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Protocol

from kv_patches.connectors.ascend_store import releases
from kv_patches.engine.protocols import Scheduler, SchedulerOutput
from kv_patches.runtime import Hook, logger, own_class, state_of, wrap
from kv_patches.scheduler.releases import POOL, leaf_connectors
from kv_patches.transfer import saves
from kv_patches.transfer.stores import sync_loads
from kv_patches.transfer.stores.engine import StoreJob, StoreMetadata, tables_of
from kv_patches.transfer.stores.sending import THREAD
from kv_patches.transfer.stores.steps import StoreConnector

_NUMBER, _VERDICTS = "kv_patches_doubtful_save", "kv_patches_sound_saves"
"""On a job and on a step's metadata. A worker without the package ignores both."""


class _WorkerHalf(Protocol):
    connector_worker: object


@dataclass
class _DoubtfulSave:
    blocks: set[int]
    cause: sync_loads.LoadingStep


class _Verdicts:
    """The scheduler's side."""

    def __init__(self, scheduler: Scheduler, connector: StoreConnector) -> None:
        self._doubtful: dict[int, _DoubtfulSave] = {}
        self._numbers = itertools.count()
        self._given_out = saves.Allocations(scheduler.kv_cache_manager.block_pool)
        # The runner of a Mamba model writes to a step's new blocks before it binds the step's metadata.
        self._writes_early = bool(vars(scheduler)["needs_kv_cache_zeroing"])
        sync_loads.SyncLoads(scheduler, connector, self._doubt, sync_loads.store_tables)
        wrap(connector, "build_connector_meta", self._send)
        wrap(scheduler.kv_cache_manager.block_pool, "reset_prefix_cache", self._reset)

    def _reset(self, reset: Callable[[], bool]) -> bool:
        """Cancels the waiting saves, since a sleep or new weights follow a reset and spoil their blocks."""
        for save in self._doubtful.values():
            save.cause = replace(save.cause, is_sound=False)
        return reset()

    def _doubt(self, job: StoreJob, cause: sync_loads.LoadingStep) -> None:
        setattr(job, _NUMBER, number := next(self._numbers))
        self._doubtful[number] = _DoubtfulSave(set().union(*tables_of(job)), cause)

    def _send(self, build: Callable[[SchedulerOutput], object], scheduler_output: SchedulerOutput) -> object:
        given_out = self._given_out.take()
        verdicts = {}
        for number, save in list(self._doubtful.items()):
            is_sound, is_reused = save.cause.is_sound, not save.blocks.isdisjoint(given_out)
            if is_reused or is_sound is not None:
                verdicts[number] = bool(is_sound) and not (is_reused and self._writes_early)
                del self._doubtful[number]
        metadata = build(scheduler_output)
        if verdicts:
            setattr(metadata, _VERDICTS, verdicts)
        return metadata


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


def _awaiting_verdicts(connector: _WorkerHalf) -> dict[int, _LatePuts]:
    return {}


def _bind(
    bind: Callable[[StoreMetadata], None], connector: _WorkerHalf, connector_metadata: StoreMetadata
) -> None:
    awaiting = state_of(connector, _awaiting_verdicts)
    for number, is_sound in vars(connector_metadata).pop(_VERDICTS, {}).items():
        if puts := awaiting.pop(number, None):
            puts.settle(is_sound)
    for job in connector_metadata.requests:
        if _NUMBER in vars(job):
            awaiting[vars(job)[_NUMBER]] = state_of(job, _LatePuts)
    bind(connector_metadata)


def _run(run: Callable[[object], None], thread: object, req_meta: object) -> None:
    _running.set(state_of(req_meta, _LatePuts) if hasattr(req_meta, _NUMBER) else None)
    run(req_meta)


def _put(put: Callable[..., object], keys: list[str], *args: object, **kwargs: object) -> object:
    call, puts = functools.partial(put, keys, *args, **kwargs), _running.get()
    return call() if puts is None else puts.put(call, len(keys))


def _build_worker(init: Callable[..., None], connector: _WorkerHalf, *args: object, **kwargs: object) -> None:
    init(*args, **kwargs)
    if worker := vars(connector).get("connector_worker"):
        wrap(worker.m_store, "put", _put)


def _start(scheduler: Scheduler, connector: StoreConnector) -> None:
    options = vars(connector.connector_scheduler)
    is_alone = len(leaf_connectors(scheduler.connector)) == 1
    if not (options["use_layerwise"] or (options["load_async"] and is_alone)):
        _Verdicts(scheduler, connector)


def _patch_connector(module: ModuleType) -> None:
    wrap(own_class(module, releases.NAME), "__init__", _build_worker)
    wrap(own_class(module, releases.NAME), "bind_connector_metadata", _bind)


def _patch_thread(module: ModuleType) -> None:
    wrap(own_class(module, THREAD), "_handle_request", _run)


HOOKS = (
    saves.scheduler_hook(
        releases.CONNECTOR,
        _start,
        (
            *sync_loads.SEAMS,
            f"{POOL}.reset_prefix_cache()",
            "Scheduler.needs_kv_cache_zeroing",
            f"{releases.SCHEDULER}.use_layerwise",
            f"{releases.SCHEDULER}.load_async",
        ),
    ),
    Hook(
        releases.CONNECTOR_MODULE,
        _patch_connector,
        (
            f"{releases.NAME}.__init__(...)",
            f"{releases.NAME}.bind_connector_metadata(connector_metadata)",
            f"{releases.NAME}.connector_worker",
            f"{releases.WORKER}.m_store",
            f"{releases.BACKEND}.put(keys, ...)",
        ),
    ),
    Hook(releases.THREADS_MODULE, _patch_thread, (f"{THREAD}._handle_request(req_meta)",)),
)
