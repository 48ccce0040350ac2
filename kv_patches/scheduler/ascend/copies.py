"""Symptom: on vllm-ascend's balance, dynamic-batch or recompute scheduler, a request with a KV load
hangs, gets wrong tokens or kills the engine.

Cause: up to vllm-ascend 0.24 each is a copy of an older vLLM's scheduler, with one policy added.
- Up to 0.21 the balance scheduler never looks at `skipped_waiting`, and forgets what a request has loaded.
- The dynamic-batch scheduler calls methods that vLLM has changed, and preempts without telling anyone.
- The recompute scheduler never finishes a request that it sends back to the proxy, so a step in flight
  still updates it. It miscounts its padding for draft tokens after a prefix hit or a sync load, and up
  to 0.21 takes every block of a load for full. On 0.23 it has the fault of `hybrid_hits`, before vLLM did.

Rule: where a copy has fallen behind, vLLM's own method runs, under the copy's policy.
"""

import sys
from collections.abc import Sequence
from typing import Protocol, SupportsInt
from weakref import WeakKeyDictionary

from kv_patches.engine.addresses import SCHEDULER_MODULE
from kv_patches.engine.protocols import Request, Scheduler, SchedulerOutput
from kv_patches.runtime import ASCEND, Inner, Message, Patch, own_class
from kv_patches.scheduler.ascend import releases as ascend


class _Balancing(Scheduler, Protocol):
    max_num_running_reqs: int
    balance_queue: Sequence[SupportsInt]
    """How many requests each DP rank is running."""


class _BudgetRefiner(Protocol):
    def refine_budget(self, running_request: list[Request], budget: int) -> int: ...


class _Batching(Scheduler, Protocol):
    budget_refiner: _BudgetRefiner


class _SentBack(Protocol):
    request_id: str


class _RecomputeOutput(SchedulerOutput, Protocol):
    recomputed_reqs: list[_SentBack] | None


def _schedule_within(scheduler: Scheduler, limit: str, value: int) -> SchedulerOutput:
    """Runs vLLM's own `schedule` once, with one of the scheduler's limits lowered."""
    usual = vars(scheduler)[limit]
    setattr(scheduler, limit, min(usual, value))
    try:
        return own_class(sys.modules[SCHEDULER_MODULE], "Scheduler").schedule(scheduler)
    finally:
        setattr(scheduler, limit, usual)


def schedule_balanced(copy: object, scheduler: _Balancing) -> SchedulerOutput:
    """Replaces the balance scheduler's `schedule`: no DP rank admits a request while one of them is full."""
    most = scheduler.max_num_running_reqs
    is_full = max(map(int, scheduler.balance_queue)) == most
    return _schedule_within(scheduler, "max_num_running_reqs", len(scheduler.running) if is_full else most)


def schedule_dynamically(copy: object, scheduler: _Batching) -> SchedulerOutput:
    """Replaces the dynamic-batch scheduler's `schedule` with vLLM's own, under the same policy.

    Decodes go first, and the token budget follows their number and length.
    """
    budget = scheduler.budget_refiner.refine_budget(scheduler.running, scheduler.max_num_scheduled_tokens)
    scheduler.running.sort(key=lambda request: request.num_computed_tokens < request.num_prompt_tokens)
    return _schedule_within(scheduler, "max_num_scheduled_tokens", budget)


def finish_recomputed(schedule: Inner[_RecomputeOutput], scheduler: Scheduler) -> _RecomputeOutput:
    """Aborts the requests that go back to the proxy, as later releases do. The stop reason stays."""
    batch = schedule()
    for each in batch.recomputed_reqs or ():
        request = scheduler.requests[each.request_id]
        if not request.resumable:  # A session's next turn would be answered without those before it.
            scheduler.finish_requests(each.request_id, type(request.status)["FINISHED_ABORTED"])
    return batch


def end_load(end: Inner[None], scheduler: Scheduler, request: Request) -> None:
    """Ends a partial load with vLLM's own method. vllm-ascend's copy is right only for a whole prompt."""
    if request.num_computed_tokens >= request.num_tokens:
        end(request)
    else:
        own_class(sys.modules[SCHEDULER_MODULE], "Scheduler")._update_waiting_for_remote_kv(
            scheduler, request
        )


class Padding:
    """The copy pads a request's first step with drafts, and counts them from `num_computed_tokens`.

    That is still 0 after a prefix hit or a sync load, so the padding is set aside until the prompt is loaded.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._set_aside: WeakKeyDictionary[Request, list[int]] = WeakKeyDictionary()

    def add_request(self, add: Inner[None], request: Request) -> None:
        add(request)
        if request.spec_token_ids:
            self._set_aside[request], request.spec_token_ids = request.spec_token_ids, []

    def end_load(self, end: Inner[None], request: Request) -> None:
        end(request)
        if request in self._set_aside and request.num_computed_tokens == request.num_tokens - 1:
            request.spec_token_ids = self._set_aside.pop(request)


PATCH = Patch(
    name="scheduler.ascend-copies",
    symptom="With the balance, dynamic-batch or recompute scheduler, a KV load hangs or kills the engine",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/8808",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested("<0.24"),
    not_needed={"this build's copies of the scheduler keep up with vLLM's": ~ascend.COPIES_ARE_BEHIND},
    messages=(
        "'KVCacheManager' object has no attribute 'create_empty_block_list'",
        Message("KeyError", within="scheduler_dynamic_batch"),
    ),
    cause="The dynamic-batch scheduler ends a KV load with calls that its vLLM no longer has",
)
