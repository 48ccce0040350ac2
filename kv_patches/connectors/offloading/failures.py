"""Symptom: one failed copy kills a server with `--kv-offloading-size`, or a failed load spreads to its cache.

Cause: the worker asserts that every copy succeeds. And when another child of `MultiConnector` fails a
load within the step, that step's saves have been planned already.

Rules:
1. A copy that fails or is refused is reported once, as any other. A load is reported as failed.
2. What a failed save has written is never offered. Up to 0.20 a worker has no way to say that it failed,
   so its assertion stands.
3. Nor is any save that was under way when a load failed, on a server that makes loads within a step. It may
   have read that load's blocks. No save reads those of an asynchronous load.
   Up to 0.20 a preemption ends a request's saves at once, so they are discarded if a step in flight loads.
4. `load_budget.py` has the rules for the connector's own loads within a step.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Protocol

from kv_patches.connectors.offloading import engine, load_budget
from kv_patches.connectors.offloading.engine import (
    BY_REQUEST,
    CONNECTOR,
    PLANNER,
    STATES,
    WORKER,
    CopyResult,
    EndedCopy,
    OffloadConnector,
    OffloadKey,
    OffloadWorker,
)
from kv_patches.engine.protocols import Scheduler, SchedulerOutput
from kv_patches.runtime import VLLM, Hook, Message, Patch, defines, logger, members, own_class, state_of, wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.waiting import Offer
from kv_patches.transfer import load_failures, saves
from kv_patches.transfer.stores import sync_loads

FAILED = "kv_patches_failed_jobs"
"""On a worker's metadata: the saves among its completed jobs that have failed."""
TAKES_FAILURES = "kv_patches_takes_failures"
"""On a step's metadata. A scheduler without the package would offer what a failed save has written."""


class FailedCopies:
    """Wraps one worker's copier, so that a failed copy is reported, and the worker sees it succeed."""

    def __init__(self, worker: OffloadWorker) -> None:
        self.can_fail_saves = False
        self._worker = worker
        self._loads: dict[int, tuple[str, list[int]]] = {}
        self._refused: list[CopyResult] = []
        for name in ("transfer_async", "submit_load", "submit_store"):
            if hasattr(worker.worker, name):
                wrap(worker.worker, name, self._submit)
        wrap(worker.worker, "get_finished", self._take_results)

    def _submit(self, submit: Callable[..., bool], job_id: int, *specs: object) -> bool:
        if (request_id := self._loader(job_id)) is not None:
            self._loads[job_id] = request_id, engine.gpu_blocks(specs, is_save=False)
        if not submit(job_id, *specs):
            self._refused.append(EndedCopy(job_id, success=False))
        return True

    def _loader(self, job_id: int) -> str | None:
        fields = vars(self._worker)
        if "_load_jobs" in fields:  # from 0.21
            return fields["_load_jobs"].get(job_id)
        request_id, is_save = fields["_jobs"][job_id]
        return None if is_save else request_id

    def _take_results(self, get_finished: Callable[[], Iterable[CopyResult]]) -> list[CopyResult]:
        results, self._refused = [*self._refused, *get_finished()], []
        return [self._ended(result) for result in results]

    def _ended(self, result: CopyResult) -> CopyResult:
        load = self._loads.pop(result.job_id, None)
        is_within_step = not load and result.job_id in getattr(self._worker, "_load_jobs", ())
        if result.success or is_within_step or not (load or self.can_fail_saves):
            return result
        logger.warning("kv-patches: the offloading %s %d failed", "load" if load else "save", result.job_id)
        if load:
            request_id, blocks = load
            load_failures.report(self._worker, request_id, [blocks])
        else:
            vars(vars(self._worker)["_connector_worker_meta"]).setdefault(FAILED, set()).add(result.job_id)
        return EndedCopy(result.job_id)


def _start_step(
    bind: Callable[[object], None], connector: OffloadConnector, connector_metadata: object
) -> None:
    state_of(connector.connector_worker, FailedCopies).can_fail_saves = TAKES_FAILURES in vars(
        connector_metadata
    )
    bind(connector_metadata)


def _merge_failures(aggregate: Callable[[object], object], metadata: object, other: object) -> object:
    merged = aggregate(other)
    if failed := {*vars(metadata).get(FAILED, ()), *vars(other).get(FAILED, ())}:
        setattr(merged, FAILED, failed)
    return merged


class _OutputWithFailures(Protocol):
    invalid_block_ids: set[int]
    kv_connector_worker_meta: object


class _SyncLoadWatch:
    """Whether any of a scheduler's connectors has ever offered a load within a step."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.has_seen_one = False
        wrap(scheduler.connector, "get_num_new_matched_tokens", self._match)

    def _match(self, match: Callable[[], Offer]) -> Offer:
        tokens, is_async = match()
        self.has_seen_one |= bool(tokens) and not is_async
        return tokens, is_async


class DiscardedSaves:
    """For one scheduler: the keys whose save ends as a failure, whatever the workers say of it."""

    def __init__(self, scheduler: Scheduler, connector: OffloadConnector) -> None:
        self._planner = connector.connector_scheduler
        self._keys: set[OffloadKey] = set()
        self._sync_loads = _SyncLoadWatch(scheduler)
        wrap(self._planner, "update_connector_output", self._note_failures)
        wrap(self._planner, "build_connector_meta", self._build)
        self._by_job = engine.reports_by_job(self._planner)
        can_miss_a_failure = not self._by_job and scheduler.connector is not connector
        self._loading_steps = (
            sync_loads.LoadingSteps(scheduler, connector).in_flight if can_miss_a_failure else []
        )

    def _build(self, build: Callable[[SchedulerOutput], object], scheduler_output: SchedulerOutput) -> object:
        if not self._by_job:
            for request_id in (scheduler_output.preempted_req_ids or ()) if self._loading_steps else ():
                self._keys.update(vars(self._planner)["_reqs_being_stored"].get(request_id, ()))
            with self._discarding():  # It completes a preempted request's saves here.
                return build(scheduler_output)
        metadata = build(scheduler_output)
        setattr(metadata, TAKES_FAILURES, True)
        return metadata

    def _note_failures(
        self, update: Callable[[_OutputWithFailures], None], connector_output: _OutputWithFailures
    ) -> None:
        reports = connector_output.kv_connector_worker_meta
        if connector_output.invalid_block_ids and self._sync_loads.has_seen_one:
            self._keys.update(*self._open_saves())
        elif reports is not None and (failed := getattr(reports, FAILED, None)):
            jobs = engine.open_jobs(self._planner)
            self._keys.update(*(jobs[job_id].keys for job_id in failed if job_id in jobs))
        if not self._keys:
            return update(connector_output)
        with self._discarding():
            return update(connector_output)

    def _discarding(self) -> AbstractContextManager[None]:
        return wrap(self._planner.manager, "complete_store", self._complete) if self._keys else nullcontext()

    def _open_saves(self) -> Iterable[Collection[OffloadKey]]:
        if self._by_job:
            return [job.keys for job in engine.open_jobs(self._planner).values() if job.is_store]
        return vars(self._planner)["_reqs_being_stored"].values()

    def _complete(
        self, complete: Callable[..., None], keys: Collection[OffloadKey], *args: object, **kwargs: object
    ) -> None:
        if not self._keys.isdisjoint(keys):
            saves.SKIPPED.record("%d chunks are discarded after a failed copy", len(keys))
            self._keys.difference_update(keys)
            kwargs["success"] = False
        complete(keys, *args, **kwargs)


def _use_own_failures(scheduler: Scheduler, connector: OffloadConnector) -> None:
    """Discards the saves under way when a sync load fails, by the failure mark that jobs have from 0.34."""
    planner, watch = connector.connector_scheduler, _SyncLoadWatch(scheduler)

    def note(update: Callable[[_OutputWithFailures], None], connector_output: _OutputWithFailures) -> None:
        if connector_output.invalid_block_ids and watch.has_seen_one:
            for job in engine.open_jobs(planner).values():
                job.failed |= job.is_store
        update(connector_output)

    wrap(planner, "update_connector_output", note)


def _patch_worker(module: ModuleType) -> None:
    wrap(own_class(module, "OffloadingConnector"), "bind_connector_metadata", _start_step)


def _patch_metadata(module: ModuleType) -> None:
    wrap(own_class(module, "OffloadingWorkerMetadata"), "aggregate", _merge_failures)


_ASSERTS_SUCCESS = ~defines(f"{engine.COMMON}:OffloadingWorkerMetadata.failed_jobs")
_COPIER = f"{releases.CONNECTORS}.offloading.worker:OffloadingWorker"
_PLANNER_SEAMS = (
    *members(CONNECTOR, "connector_scheduler", "get_num_new_matched_tokens(...)"),
    f"{PLANNER}.update_connector_output(connector_output)",
    *members("vllm.v1.outputs:KVConnectorOutput", "invalid_block_ids", "kv_connector_worker_meta"),
)
_DISCARDING_SEAMS = (
    *_PLANNER_SEAMS,
    *sync_loads.SEAMS,
    f"{releases.OUTPUT}:SchedulerOutput.preempted_req_ids",
    f"{PLANNER}.manager",
    f"{engine.JOBS_SEAM} | {PLANNER}._reqs_being_stored",
    " | ".join(f"{home}:OffloadingManager.complete_store" for home in (STATES, engine.MODULE)),
)

PATCH = Patch(
    name="worker.offloading-failures",
    symptom="With --kv-offloading-size, a failed copy kills the engine, or a failed load is offloaded",
    upstream=releases.links("issues", 39732),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    needs=load_failures.NEEDS,
    hooks=(
        saves.scheduler_hook(CONNECTOR, DiscardedSaves, _DISCARDING_SEAMS, when=_ASSERTS_SUCCESS),
        saves.scheduler_hook(
            CONNECTOR,
            _use_own_failures,
            (
                *_PLANNER_SEAMS,
                engine.JOBS_SEAM,
                *members(f"{STATES}:TransferJobStatus", "failed", "is_store"),
            ),
            when=~_ASSERTS_SUCCESS,
        ),
        Hook(
            engine.MODULE,
            _patch_worker,
            (
                "OffloadingConnector.bind_connector_metadata(connector_metadata)",
                f"{WORKER}.worker",
                f"{WORKER}._load_jobs | {WORKER}._jobs",
                f"{_COPIER}.submit_load | {_COPIER}.transfer_async | OffloadingWorker.transfer_async",
                f"{_COPIER}.submit_store | {_COPIER}.transfer_async | OffloadingWorker.transfer_async",
                f"{_COPIER}.get_finished() | OffloadingWorker.get_finished()",
            ),
            when=_ASSERTS_SUCCESS,
        ),
        Hook(
            engine.COMMON,
            _patch_metadata,
            (
                "OffloadingWorkerMetadata.aggregate(other)",
                f"{WORKER}._connector_worker_meta",
                *members(f"{STATES}:TransferJobStatus", "keys", "is_store"),
            ),
            when=_ASSERTS_SUCCESS & ~BY_REQUEST,
        ),
        *load_failures.hooks(engine.MODULE, "OffloadingConnector", when=_ASSERTS_SUCCESS),
        *load_budget.HOOKS,
    ),
    connector="OffloadingConnector",
    cause="A copy to or from the offloading medium failed, and the worker asserts that none does",
    messages=(
        "assert transfer_result.success",
        Message("assert success", within="in start_kv_transfers"),
        Message("assert success", within="in handle_preemptions"),
        "KV offload sync load job ... failed",
    ),
)
