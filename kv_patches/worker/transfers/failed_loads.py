"""Symptom: after a KV load fails, a client gets a wrong token, or the engine dies.

Cause: the scheduler only moves the request's count of computed tokens back. Steps in flight still
deliver what they sampled from the bad blocks, the blocks stay in the prefix cache, a request that
was just preempted is overlooked, and a model with several cache groups is not handled at all.

Rules:
1. Nothing that was computed from a failed load reaches a client or stays in the prefix cache.
2. Under the policy `fail`, each damaged request ends with an error.
3. Under `recompute`, it goes on from its valid prefix where that is safe, and otherwise starts
   again. It is not loaded a second time, since a load that keeps failing would never end.
"""

import time
from functools import partial
from typing import Any
from weakref import WeakSet

from kv_patches.runtime import VLLM, Intervention, Patch, logger
from kv_patches.scheduler.attach import REQUEST, attach, on_every_scheduler, wrap
from kv_patches.scheduler.tracker import Tracker, empty_step
from kv_patches.worker.transfers import releases, tables
from kv_patches.worker.transfers.damage import trace
from kv_patches.worker.transfers.shadow import Shadow

FAILED_LOADS = Intervention(
    "failed_loads", "Requests that failed or were computed again after a failed KV load"
)


class FailedLoads:
    SEAMS = (
        *Tracker.SEAMS,
        *tables.SEAMS,
        *releases.BLOCK_SIZE_SEAMS,
        *releases.UNLOAD_SEAMS,
        "Scheduler._handle_invalid_blocks(invalid_block_ids, ...)",
        "Scheduler._preempt_request(request, timestamp)",
        "Scheduler.failed_recving_kv_req_ids",
        "Scheduler.recompute_kv_load_failures",
        "Scheduler.running",
        "Scheduler.max_num_scheduled_tokens",
        f"{releases.MANAGER}.evict_blocks(block_ids)",
        f"{releases.POOL}.null_block",
        f"{REQUEST}.is_prefill_chunk",
        "vllm.v1.core.sched.output:SchedulerOutput.preempted_req_ids",
        "vllm.v1.outputs:KVConnectorOutput.invalid_block_ids",
    )

    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.request import RequestStatus

        if scheduler.connector is None:
            return
        self._scheduler = scheduler
        self._status = RequestStatus
        self._counted: WeakSet[Any] = WeakSet()
        self._tracker = attach(scheduler, Tracker)
        wrap(scheduler, "update_from_output", self._update)
        if hasattr(scheduler, "_handle_failed_recving"):
            wrap(scheduler, "_handle_failed_recving", self._on_failed_requests)

    def _update(
        self, update: Any, scheduler_output: Any, model_runner_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        report = model_runner_output.kv_connector_output
        if report is None or not report.invalid_block_ids:
            return update(scheduler_output, model_runner_output, *args, **kwargs)
        with Shadow(
            self._scheduler, "_handle_invalid_blocks", partial(self._on_failed_blocks, scheduler_output)
        ):
            return update(scheduler_output, model_runner_output, *args, **kwargs)

    def _on_failed_requests(self, handle: Any, failed_req_ids: set[str]) -> set[str]:
        """Newer releases can name a failed async load by its request, and handle that well."""
        for request_id in failed_req_ids:
            request = self._scheduler.requests.get(request_id)
            if request is not None and request.status == self._status.WAITING_FOR_REMOTE_KVS:
                self._note(request)
        return handle(failed_req_ids)

    def _on_failed_blocks(
        self, batch: Any, handle: Any, invalid_block_ids: set[int], *args: Any, **kwargs: Any
    ) -> set[str]:
        """The requests whose output in `batch` is skipped. Under `fail`, the scheduler then ends them."""
        scheduler = self._scheduler
        pool = scheduler.kv_cache_manager.block_pool
        sizes, null = releases.block_sizes(scheduler), pool.null_block.block_id
        in_use = tables.in_use(scheduler, [batch, *(step.batch for step in self._tracker.flight.steps)])
        damage = trace(invalid_block_ids, in_use, sizes, null)
        requests = [scheduler.requests[name] for name in damage.valid_tokens if name in scheduler.requests]
        damaged = {request.request_id: request for request in requests if not request.is_finished()}
        for request in damaged.values():
            self._note(request)

        if len(sizes) == 1:
            for request_id in handle(set(invalid_block_ids) - {null}, *args, **kwargs):
                damaged.setdefault(request_id, scheduler.requests[request_id])
        elif damaged:
            policy = "recompute" if scheduler.recompute_kv_load_failures else "fail"
            logger.warning("kv-patches: KV load failure (failure_policy=%s) for %r", policy, list(damaged))
        bad = {block for block in damage.bad_blocks if 0 <= block < len(pool.blocks)}
        if any(pool.blocks[block].block_hash is not None for block in bad):
            scheduler.kv_cache_manager.evict_blocks(bad)
        for request_id, request in damaged.items():
            self._recover(request, self._resumes_from(request, damage.valid_tokens.get(request_id, 0)))
        return set(damaged)

    def _note(self, request: Any) -> None:
        # The ranks of one load can fail in different steps.
        if request not in self._counted:
            self._counted.add(request)
            FAILED_LOADS.record("the KV load of request %r failed", request.request_id)
        if self._scheduler.recompute_kv_load_failures:
            attach(self._scheduler, Recomputation).without_load.add(request)

    def _resumes_from(self, request: Any, valid_tokens: int) -> int:
        """A window or a recurrent state is kept only for the end of the load, so it has no valid prefix."""
        groups = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        return valid_tokens if len(groups) == 1 and not any(block.is_null for block in groups[0]) else 0

    def _recover(self, request: Any, valid_tokens: int) -> None:
        scheduler = self._scheduler
        self._tracker.drop(request)
        if not scheduler.recompute_kv_load_failures:
            # A connector that saves the failed request is then offered its valid blocks alone.
            releases.set_computed(scheduler, request, min(request.num_computed_tokens, valid_tokens))
        elif request.status == self._status.WAITING_FOR_REMOTE_KVS:
            releases.set_computed(scheduler, request, min(request.num_computed_tokens, valid_tokens))
            scheduler.failed_recving_kv_req_ids.add(request.request_id)
        elif request.status == self._status.RUNNING:
            request.is_prefill_chunk = True
            recomputation = attach(scheduler, Recomputation)
            in_flight = self._tracker.flight.carries(request.request_id)
            if in_flight or not self._rewound_safely(request, valid_tokens):
                recomputation.to_restart.add(request)
            recomputation.rests |= not in_flight
        elif request.num_computed_tokens:
            releases.unload(scheduler, request)

    def _rewound_safely(self, request: Any, valid_tokens: int) -> bool:
        """The V2 runner keeps its own count of computed tokens, so it cannot be rewound."""
        scheduler = self._scheduler
        return (
            request.num_computed_tokens <= valid_tokens
            and not vars(scheduler).get("use_v2_model_runner", True)
            and not any(
                block.is_null for block in scheduler.kv_cache_manager.get_blocks(request.request_id).blocks[0]
            )
        )


class Recomputation:
    """Attached at the first failure, so that a server with none does not pay for it."""

    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.request import RequestStatus

        self.to_restart: WeakSet[Any] = WeakSet()
        self.without_load: WeakSet[Any] = WeakSet()
        """Until each is running again."""
        self.rests = False
        """The next step is empty. Otherwise a runner can feed a rewound request its last sample."""
        self._scheduler = scheduler
        self._running = RequestStatus.RUNNING
        self._tracker = attach(scheduler, Tracker)
        wrap(scheduler, "schedule", self._schedule)

    def _schedule(self, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler = self._scheduler
        if self.rests:
            self.rests = False
            return empty_step(scheduler, schedule, *args, **kwargs)
        if not (self.without_load or self.to_restart):
            return schedule(*args, **kwargs)
        restarted = [request for request in scheduler.running if request in self.to_restart]
        self.to_restart.clear()
        for request in restarted:
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic())
            self._tracker.drop(request)
            # It sits this step out: connectors expect to hear of a preemption before the resumption.
            scheduler.waiting.remove_request(request)
        with Shadow(scheduler.connector, "get_num_new_matched_tokens", self._match):
            batch = schedule(*args, **kwargs)
        for request in reversed(restarted):
            scheduler.waiting.prepend_request(request)
            # Up to 0.24 a batch names only those that were preempted to make room for it.
            batch.preempted_req_ids = {*(batch.preempted_req_ids or ()), request.request_id}
        self.without_load -= {r for r in self.without_load if r.status == self._running or r.is_finished()}
        return batch

    def _match(self, match: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        answer = match(request, *args, **kwargs)
        return (0, False) if answer[0] and request in self.without_load else answer


PATCH = Patch(
    name="worker.failed-loads",
    symptom="After a KV load fails, a client gets a wrong token, or the engine dies",
    upstream=tuple(
        f"https://github.com/vllm-project/vllm/issues/{number}" for number in (49250, 34484, 45474, 50687)
    ),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(on_every_scheduler(FailedLoads, *FailedLoads.SEAMS),),
    messages=(
        "ValueError: too many values to unpack (expected 1)",
        "A KV connector reported block-level load failures (invalid_block_ids) which is not supported",
    ),
)
