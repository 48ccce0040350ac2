"""Symptom: one failed copy kills a server with `--kv-offloading-size`, or a failed load spreads to its cache.

Cause: the worker asserts that every copy succeeds. And when another child of `MultiConnector` fails a
load within the step, that step's saves have been planned already.

Rules:
1. A copy that fails or is refused is reported once, as any other. A load is reported as failed.
2. What a failed save has written is never offered. Up to 0.20 a worker has no way to say that it failed,
   so it fails each load from those slots until they are written again.
3. Nor is any save that was under way when a load failed, on a server that makes loads within a step. It may
   have read that load's blocks. No save reads those of an asynchronous load.
   Up to 0.20 a preemption ends a request's saves at once, so they are discarded if a step in flight loads.
4. `load_budget.py` has the rules for the connector's own loads within a step.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from kv_patches.connectors.offloading import releases
from kv_patches.connectors.offloading.copier import Copier, CopyResult
from kv_patches.connectors.offloading.protocols import (
    OffloadConnector,
    OffloadKey,
    OffloadPlanner,
    OffloadWorker,
)
from kv_patches.engine.added_fields import FAILED_JOBS, TAKES_FAILURES
from kv_patches.engine.addresses import links
from kv_patches.engine.protocols import Scheduler, SchedulerOutput
from kv_patches.runtime import VLLM, Inner, Message, Patch, logger, state_of, wrap
from kv_patches.scheduler.places import Places
from kv_patches.scheduler.waiting import Offer
from kv_patches.transfer import load_failures, saves
from kv_patches.transfer.stores.sync_loads import LoadingSteps


class FailedCopies:
    """Reports one worker's failed copies, and lets the worker see them succeed."""

    def __init__(self, worker: OffloadWorker) -> None:
        self._worker, copier = worker, state_of(worker, Copier)
        self._loads: dict[int, tuple[str, list[int]]] = {}
        self.can_fail_saves = False
        self._slots: dict[int, set[int]] = {}
        self._spoiled_slots: set[int] = set()
        copier.on_submit = self._submit
        copier.on_result.append(self._ended)

    def _submit(self, submit: Inner[bool], job_id: int, *specs: object) -> bool:
        request_id = releases.loads_of(self._worker).get(job_id)
        if request_id is not None:
            self._loads[job_id] = request_id, releases.gpu_blocks(specs, is_save=False)
        if not self.can_fail_saves:
            self._slots[job_id] = releases.cache_slots(specs, is_save=request_id is None)
        return submit(job_id, *specs)

    def _ended(self, result: CopyResult) -> CopyResult:
        load, slots = self._loads.pop(result.job_id, None), self._slots.pop(result.job_id, set())
        is_save = not load and result.job_id not in releases.loads_of(self._worker)
        if is_save:
            self._spoiled_slots -= slots
        if result.success and self._spoiled_slots.isdisjoint(slots):
            return result
        if load:
            load_failures.report(self._worker, load[0], [load[1]])
        elif is_save and self.can_fail_saves:
            report = vars(self._worker)["_connector_worker_meta"]
            vars(report).setdefault(FAILED_JOBS, set()).add(result.job_id)
        elif is_save and slots:
            self._spoiled_slots |= slots
        else:
            return result
        logger.warning("kv-patches: the offloading %s %d failed", "load" if load else "save", result.job_id)
        return CopyResult(result.job_id)


def bind(inner: Inner[None], connector: OffloadConnector, connector_metadata: object) -> None:
    # A scheduler without the package would offer what a failed save has written.
    copies = state_of(connector.connector_worker, FailedCopies)
    copies.can_fail_saves = hasattr(connector_metadata, TAKES_FAILURES)
    inner(connector_metadata)


def merge_failures(aggregate: Inner[object], metadata: object, other: object) -> object:
    merged = aggregate(other)
    if failed := {*vars(metadata).get(FAILED_JOBS, ()), *vars(other).get(FAILED_JOBS, ())}:
        setattr(merged, FAILED_JOBS, failed)
    return merged


class SyncOffers:
    """Whether any of a scheduler's connectors has ever offered a load within a step."""

    def __init__(self, connector: object, scheduler: Scheduler) -> None:
        self.has_seen_one = False

    def match(self, match: Inner[Offer]) -> Offer:
        tokens, is_async = match()
        self.has_seen_one |= bool(tokens) and not is_async
        return tokens, is_async


class DiscardedSaves:
    """For one planner: the keys whose save ends as a failure, whatever the workers say of it."""

    def __init__(self, planner: OffloadPlanner, scheduler: Scheduler) -> None:
        self._planner, self._steps = planner, state_of(scheduler, LoadingSteps)
        self._offers = state_of(scheduler.connector, SyncOffers, scheduler)
        self._keys: set[OffloadKey] = set()
        state_of(scheduler, Places).on_nan.append(self._discard_saves_of)

    def _discard_saves_of(self, request_id: str) -> None:
        self._keys.update(releases.fail_saves(self._planner, request_id))

    def ask_for_failures(self, build: Inner[object]) -> object:
        setattr(metadata := build(), TAKES_FAILURES, True)
        return metadata

    def discard_preempted(self, build: Inner[object], scheduler_output: SchedulerOutput) -> object:
        """A connector that reports by request completes a preempted request's saves as it plans a step."""
        for request_id in (scheduler_output.preempted_req_ids or ()) if self._steps.in_flight else ():
            self._keys.update(vars(self._planner)["_reqs_being_stored"].get(request_id, ()))
        self._steps.plan(scheduler_output)
        with self._discarding():
            return build(scheduler_output)

    def note_failures(self, update: Inner[None], connector_output: Any) -> None:
        if connector_output.invalid_block_ids and self._offers.has_seen_one:
            self._keys.update(*releases.open_saves(self._planner))
        elif failed := getattr(connector_output.kv_connector_worker_meta, FAILED_JOBS, None):
            jobs = releases.open_jobs(self._planner)
            self._keys.update(*(jobs[job_id].keys for job_id in failed if job_id in jobs))
        with self._discarding():
            update(connector_output)

    def mark_failures(self, update: Inner[None], connector_output: Any) -> None:
        """Does the same by the mark that the connector's own jobs have from 0.34."""
        if connector_output.invalid_block_ids and self._offers.has_seen_one:
            for job in releases.open_jobs(self._planner).values():
                job.failed |= job.is_store
        update(connector_output)

    def _discarding(self) -> AbstractContextManager[None]:
        return wrap(self._planner.manager, "complete_store", self._complete) if self._keys else nullcontext()

    def _complete(
        self, complete: Inner[None], keys: Collection[OffloadKey], *args: object, **kwargs: object
    ) -> None:
        if not self._keys.isdisjoint(keys):
            saves.SKIPPED.record("%d chunks are discarded after a failed copy or a NaN", len(keys))
            self._keys.difference_update(keys)
            kwargs["success"] = False
        complete(keys, *args, **kwargs)


PATCH = Patch(
    name="worker.offloading-failures",
    symptom="With --kv-offloading-size, a failed copy kills the engine, or a failed load is offloaded",
    upstream=links("issues", 39732),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    needs=load_failures.NEEDS,
    connector="OffloadingConnector",
    cause="A copy to or from the offloading medium failed, and the worker asserts that none does",
    messages=(
        "assert transfer_result.success",
        Message("assert success", within="in start_kv_transfers"),
        Message("assert success", within="in handle_preemptions"),
        "KV offload sync load job ... failed",
    ),
)
