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
from collections.abc import Callable, Sequence
from enum import Enum
from types import ModuleType
from typing import Protocol, SupportsInt
from weakref import WeakKeyDictionary

from kv_patches.engine.protocols import Request, Result, Scheduler, SchedulerOutput
from kv_patches.runtime import (
    ASCEND,
    VLLM,
    Hook,
    Message,
    Patch,
    defines,
    members,
    mentions,
    own_class,
    release,
    wrap,
)
from kv_patches.scheduler import hybrid_hits, releases
from kv_patches.scheduler.releases import BALANCE_MODULE, RECOMPUTE_MODULE, SCHEDULER

_DYNAMIC_MODULE = "vllm_ascend.core.scheduler_dynamic_batch"
_BALANCE = f"{BALANCE_MODULE}:BalanceScheduler"
_DYNAMIC = f"{_DYNAMIC_MODULE}:SchedulerDynamicBatch"
_RECOMPUTE = f"{RECOMPUTE_MODULE}:RecomputeScheduler"


class _Balancing(Scheduler, Protocol):
    max_num_running_reqs: int
    balance_queue: Sequence[SupportsInt]
    """How many requests each DP rank is running."""


class _BudgetRefiner(Protocol):
    def refine_budget(self, running_request: list[Request], budget: int) -> int: ...


class _Batching(Scheduler, Protocol):
    budget_refiner: _BudgetRefiner


class _Recomputing(Scheduler, Protocol):
    is_mtp_kv_consumer: object

    def finish_requests(self, request_ids: str, finished_status: Enum) -> object: ...


class _SentBack(Protocol):
    request_id: str


class _RecomputeOutput(SchedulerOutput, Protocol):
    recomputed_reqs: list[_SentBack] | None


def _schedule_within(scheduler: Scheduler, limit: str, value: int) -> SchedulerOutput:
    """One pass of vLLM's own, with one of its limits lowered."""
    usual = vars(scheduler)[limit]
    setattr(scheduler, limit, min(usual, value))
    try:
        return own_class(sys.modules[releases.MODULE], "Scheduler").schedule(scheduler)
    finally:
        setattr(scheduler, limit, usual)


def _schedule_balanced(copy: object, scheduler: _Balancing) -> SchedulerOutput:
    """No DP rank admits a request while one of them is full."""
    most = scheduler.max_num_running_reqs
    is_full = max(map(int, scheduler.balance_queue)) == most
    return _schedule_within(scheduler, "max_num_running_reqs", len(scheduler.running) if is_full else most)


def _schedule_dynamically(copy: object, scheduler: _Batching) -> SchedulerOutput:
    """Decodes go first, and the token budget follows their number and length."""
    budget = scheduler.budget_refiner.refine_budget(scheduler.running, scheduler.max_num_scheduled_tokens)
    scheduler.running.sort(key=lambda request: request.num_computed_tokens < request.num_prompt_tokens)
    return _schedule_within(scheduler, "max_num_scheduled_tokens", budget)


def _finish_recomputed(schedule: Callable[[], _RecomputeOutput], scheduler: _Recomputing) -> _RecomputeOutput:
    """Aborts the requests that go back to the proxy, as later releases do. The stop reason stays."""
    batch = schedule()
    for each in batch.recomputed_reqs or ():
        request = scheduler.requests[each.request_id]
        if not request.resumable:  # A session's next turn would be answered without those before it.
            scheduler.finish_requests(each.request_id, type(request.status)["FINISHED_ABORTED"])
    return batch


def _end_load(end: Callable[[Request], None], scheduler: Scheduler, request: Request) -> None:
    """Ends a partial load with vLLM's own method. vllm-ascend's copy is right only for a whole prompt."""
    if request.num_computed_tokens >= request.num_tokens:
        end(request)
    else:
        own_class(sys.modules[releases.MODULE], "Scheduler")._update_waiting_for_remote_kv(scheduler, request)


def _pad_only_after_loads(init: Callable[[], None], scheduler: _Recomputing) -> None:
    """The copy pads a request's first step with drafts, and counts them from `num_computed_tokens`.

    That is still 0 when the connector is asked, so the padding is set aside until the prompt is loaded.
    """
    init()
    set_aside: WeakKeyDictionary[Request, list[int]] = WeakKeyDictionary()

    def ask(match: Callable[[Request], Result], request: Request) -> Result:
        if request.spec_token_ids:
            set_aside[request], request.spec_token_ids = request.spec_token_ids, []
        return match(request)

    def end_load(end: Callable[[Request], None], request: Request) -> None:
        end(request)
        if request in set_aside and request.num_computed_tokens == request.num_tokens - 1:
            request.spec_token_ids = set_aside.pop(request)

    if scheduler.is_mtp_kv_consumer:
        wrap(scheduler.connector, "get_num_new_matched_tokens", ask)
        wrap(scheduler, "_update_waiting_for_remote_kv", end_load)


def _on(address: str, method: str, wrapper: Callable[..., object]) -> Callable[[ModuleType], None]:
    def apply(module: ModuleType) -> None:
        wrap(own_class(module, address.partition(":")[2]), method, wrapper)

    return apply


_OLD_BALANCE = mentions(f"{_BALANCE}.schedule", "finished_recving_kv_req_ids") & (
    defines(f"{SCHEDULER}.skipped_waiting") & ~mentions(_BALANCE, "skipped_waiting")
)
_OLD_DYNAMIC = mentions(f"{_DYNAMIC}.schedule", "allocate_slots") & ~mentions(_DYNAMIC, "_preempt_request")
_KEEPS_RECOMPUTED = (
    mentions(f"{_RECOMPUTE}.schedule", "RecomputeReqInfo")
    & ~mentions(f"{_RECOMPUTE}.schedule", "finish_requests")
    & ~defines(f"{_RECOMPUTE}._finish_recomputed_request")
)
_PADS = mentions(f"{_RECOMPUTE}.add_request", "is_mtp_kv_consumer")
_PER_GROUP = "find_longest_cache_hit_per_group"
_SKIPS_STATES = mentions(f"{_RECOMPUTE}.schedule", _PER_GROUP) & release(VLLM, "<0.24")
_COUNTS_BLOCKS = mentions(f"{_RECOMPUTE}._update_waiting_for_remote_kv", "get_block_ids")

PATCH = Patch(
    name="scheduler.ascend-copies",
    symptom="With the balance, dynamic-batch or recompute scheduler, a KV load hangs or kills the engine",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/8808",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested("<0.24"),
    not_needed={
        "this build's copies of the scheduler keep up with vLLM's": ~(
            _OLD_BALANCE | _OLD_DYNAMIC | _KEEPS_RECOMPUTED | _PADS | _SKIPS_STATES | _COUNTS_BLOCKS
        )
    },
    hooks=(
        Hook(
            BALANCE_MODULE,
            _on(_BALANCE, "schedule", _schedule_balanced),
            (*members(_BALANCE, "schedule()", "balance_queue"), f"{SCHEDULER}.max_num_running_reqs"),
            when=_OLD_BALANCE,
        ),
        Hook(
            _DYNAMIC_MODULE,
            _on(_DYNAMIC, "schedule", _schedule_dynamically),
            (
                *members(_DYNAMIC, "schedule()", "budget_refiner"),
                "BudgetRefiner.refine_budget(running_request, budget)",
                *members(SCHEDULER, "schedule()", "max_num_scheduled_tokens"),
            ),
            when=_OLD_DYNAMIC,
        ),
        Hook(
            RECOMPUTE_MODULE,
            _on(_RECOMPUTE, "schedule", _finish_recomputed),
            (
                "RecomputeSchedulerOutput.recomputed_reqs",
                f"{SCHEDULER}.finish_requests(request_ids, finished_status)",
                f"{releases.STATUS}.FINISHED_ABORTED",
                f"{releases.REQUEST}.resumable",
            ),
            when=_KEEPS_RECOMPUTED,
        ),
        Hook(
            RECOMPUTE_MODULE,
            _on(_RECOMPUTE, "_update_waiting_for_remote_kv", _end_load),
            (f"{SCHEDULER}._update_waiting_for_remote_kv(request)",),
            when=_COUNTS_BLOCKS,
        ),
        Hook(
            RECOMPUTE_MODULE,
            _on(_RECOMPUTE, "__init__", _pad_only_after_loads),
            (
                *members(_RECOMPUTE, "is_mtp_kv_consumer", "_update_waiting_for_remote_kv(request)"),
                f"{releases.CONNECTOR}.get_num_new_matched_tokens(request, ...)",
                f"{releases.REQUEST}.spec_token_ids",
            ),
            when=_PADS,
        ),
        Hook(
            RECOMPUTE_MODULE,
            _on(_RECOMPUTE, "__init__", hybrid_hits.build),
            (
                "vllm_ascend.patch.platform.patch_kv_cache_coordinator:"
                f"AscendHybridKVCacheCoordinator.{_PER_GROUP}(block_hashes, max_cache_hit_length)",
                f"{SCHEDULER}.has_mamba_layers",
                *members(releases.REQUEST, "block_hashes", "skip_reading_prefix_cache"),
            ),
            when=_SKIPS_STATES,
        ),
    ),
    messages=(
        "'KVCacheManager' object has no attribute 'create_empty_block_list'",
        Message("KeyError", within="scheduler_dynamic_batch"),
    ),
    cause="The dynamic-batch scheduler ends a KV load with calls that its vLLM no longer has",
)
