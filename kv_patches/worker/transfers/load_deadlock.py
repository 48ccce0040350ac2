"""Symptom: a decode server stops for good, with nothing running and its pool full of finished loads.

Cause: a loaded request holds its blocks while it waits, and cannot be preempted. The scheduler stops
at the first waiting request that does not fit, so the loads never run if that is one of higher
priority, one whose own load failed, or another load that needs more room.

Rules:
1. Loaded requests are served before those that hold no blocks.
2. A request that a failed load has left without blocks waits like any other, with no reservation.
3. A load starts only if it and the loads before it all have room to finish their prompts.
4. If loaded requests still block each other, the last gives up its blocks and starts again.
"""

from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from kv_patches.runtime import VLLM, Intervention, Patch, defines
from kv_patches.scheduler.attach import SCHEDULER, attach, on_every_scheduler, wrap
from kv_patches.scheduler.tracker import Tracker
from kv_patches.worker.transfers import releases
from kv_patches.worker.transfers.shadow import Shadow

GIVEN_UP = Intervention("loads_given_up", "Loaded requests that gave up their blocks to end a deadlock")

_SELECT = "_select_waiting_queue_for_scheduling"


class _LoadedFirst:
    """Stands for the queue of loads while it has loaded requests, and shows only those."""

    def __init__(self, queue: Any, loaded: set[Any]) -> None:
        self._queue, self._loaded = queue, loaded
        self._next: deque[Any] | None = None

    def select(self, select: Any) -> Any:
        if self._next is None:
            self._next = deque(request for request in self._queue if request in self._loaded)
        return self if self._next else select()

    def peek_request(self) -> Any:
        assert self._next
        return self._next[0]

    def pop_request(self) -> Any:
        assert self._next
        self._queue.remove_request(self._next[0])
        return self._next.popleft()


class LoadOrder:
    SEAMS = (
        *Tracker.SEAMS,
        *releases.UNLOAD_SEAMS,
        f"Scheduler.{_SELECT}() | Scheduler.kv_holding_waiting",
        "Scheduler._update_waiting_for_remote_kv(request)",
        "Scheduler.failed_recving_kv_req_ids",
        "Scheduler.finished_recving_kv_req_ids",
        "Scheduler.running",
        f"{releases.MANAGER}.allocate_slots(request, ...)",
    )

    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.request import RequestStatus

        if scheduler.connector is None:
            return
        self._scheduler = scheduler
        self._status = RequestStatus
        self._flight = attach(scheduler, Tracker).flight
        self._left_waiting: set[str] = set()
        """Loaded requests that the scheduler has taken note of, but found no room for."""
        self._refused: Any = None
        wrap(scheduler, "schedule", self._schedule)

    def _schedule(self, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler = self._scheduler
        if not (scheduler.finished_recving_kv_req_ids or self._left_waiting):
            return schedule(*args, **kwargs)
        loaded = self._loaded()
        with ExitStack() as shadows:
            # Later releases serve them first themselves.
            if hasattr(scheduler, _SELECT):
                shadows.enter_context(
                    Shadow(scheduler, _SELECT, _LoadedFirst(scheduler.skipped_waiting, loaded).select)
                )
            if not (scheduler.running or self._flight.steps):
                shadows.enter_context(Shadow(scheduler.kv_cache_manager, "allocate_slots", self._allocate))
            batch = schedule(*args, **kwargs)
        refused, self._refused = self._refused, None

        left = {
            request for request in loaded if request.status in (self._status.WAITING, self._status.PREEMPTED)
        }
        for request in left:
            if not request.num_computed_tokens:
                releases.unload(scheduler, request)
        self._left_waiting = {request.request_id for request in left if request.num_computed_tokens}
        if (
            refused is not None
            and refused.request_id in self._left_waiting
            and not batch.num_scheduled_tokens
        ):
            self._make_room(refused)
        return batch

    def _loaded(self) -> set[Any]:
        """The requests that hold blocks and wait only for their turn."""
        scheduler = self._scheduler
        requests = map(
            scheduler.requests.get, self._left_waiting.union(scheduler.finished_recving_kv_req_ids)
        )
        return {
            request
            for request in requests
            if request is not None
            and not request.is_finished()
            and (request.num_computed_tokens or request.request_id in scheduler.failed_recving_kv_req_ids)
        }

    def _allocate(self, allocate: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = allocate(request, *args, **kwargs)
        if blocks is None:
            self._refused = request
        return blocks

    def _make_room(self, refused: Any) -> None:
        scheduler, loaded = self._scheduler, self._loaded()
        loading = self._status.WAITING_FOR_REMOTE_KVS
        if any(
            r.is_finished() or (r.status == loading and r not in loaded) for r in scheduler.requests.values()
        ):
            return  # The end of a transfer may yet free some blocks.
        others = [request for request in releases.load_queue(scheduler) if request in loaded - {refused}]
        if not others:
            return
        # One whose load failed has nothing to lose.
        last = min(reversed(others), key=lambda request: request.num_computed_tokens > 0)
        GIVEN_UP.record(
            "request %r gave up its blocks so that %r can run", last.request_id, refused.request_id
        )
        if last.status == loading:
            scheduler._update_waiting_for_remote_kv(last)
            last.status = self._status.PREEMPTED if last.num_preemptions else self._status.WAITING
        releases.unload(scheduler, last)
        self._left_waiting.discard(last.request_id)


class Reservations:
    """Rule 3, for releases that lack it. Without it, loads that only half fit preempt each other for ever."""

    SEAMS = (*releases.BLOCK_COUNT_SEAMS, "Scheduler.waiting", "Scheduler.skipped_waiting")

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._loads: WeakSet[Any] = WeakSet()
        if scheduler.connector is not None:
            wrap(scheduler, "schedule", self._schedule)

    def _schedule(self, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler = self._scheduler
        if not (scheduler.waiting or scheduler.skipped_waiting):
            return schedule(*args, **kwargs)
        with Shadow(scheduler.kv_cache_manager, "allocate_slots", self._allocate):
            return schedule(*args, **kwargs)

    def _allocate(self, allocate: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("delay_cache_blocks"):
            computed = kwargs["num_new_computed_tokens"] + kwargs["num_external_computed_tokens"]
            if not self._has_room(request, computed, kwargs["new_computed_blocks"]):
                return None
            self._loads.add(request)
        return allocate(request, *args, **kwargs)

    def _has_room(self, request: Any, computed: int, hit: Any) -> bool:
        scheduler = self._scheduler
        self._loads -= {
            r for r in self._loads if r.is_finished() or not 0 < r.num_computed_tokens < r.num_tokens
        }
        if not self._loads:
            return True
        reserved = sum(
            releases.blocks_needed(scheduler, r, r.num_computed_tokens, r.num_tokens) for r in self._loads
        )
        needed = releases.blocks_needed(scheduler, request, computed, request.num_tokens, hit=hit)
        return needed + reserved <= scheduler.kv_cache_manager.block_pool.get_num_free_blocks()


PATCH = Patch(
    name="worker.load-deadlock",
    symptom="A decode server stops for good, with nothing running and its pool full of finished loads",
    upstream=tuple(f"https://github.com/vllm-project/vllm/pull/{number}" for number in (45406, 57104, 57841)),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(
        on_every_scheduler(LoadOrder, *LoadOrder.SEAMS),
        replace(
            on_every_scheduler(Reservations, *Reservations.SEAMS),
            when=~defines(f"{SCHEDULER}._inflight_prefill_reserved_blocks"),
        ),
    ),
)
