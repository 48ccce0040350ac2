"""Symptom: a decode server stops for good, with nothing running and its pool full of finished loads.

Cause: a loaded request holds its blocks while it waits, and cannot be preempted. The scheduler stops
at the first waiting request that does not fit, so the loads never run if that is one of higher
priority, one whose own load failed, or another load that needs more room.

Rules:
1. Loaded requests are served before those that hold no blocks.
2. A request that a failed load has left without blocks waits like any other, with no reservation.
3. A load starts only if it and the loads before it all have room to finish their prompts.
4. If loaded requests still block each other, the last gives up its blocks and starts again. It fails if
   the connector is not proved to bear that.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any
from weakref import WeakSet

from kv_patches.engine.addresses import MANAGER, QUEUE, STATUS, links
from kv_patches.engine.protocols import KVCacheBlocks, Request, RequestQueue, Scheduler, SchedulerOutput
from kv_patches.runtime import VLLM, Cure, Inner, Intervention, Side, members, state_of, wrap
from kv_patches.scheduler import releases, waiting
from kv_patches.scheduler.flight import Flight
from kv_patches.scheduler.local_prefill import LocalPrefill
from kv_patches.scheduler.rules import rule

GIVEN_UP = Intervention("loads_given_up", "Loaded requests that gave up their blocks to end a deadlock")

_LOADING = "WAITING_FOR_REMOTE_KVS"
RESERVING = "reserving for loads"
"""The rule that reserves blocks for loads, for a build whose vLLM has it and whose schedulers do not."""


class _LoadedFirst:
    """Stands for the queue of loads while it has loaded requests, and shows only those.

    It looks for them in batches, since thousands can be loaded and a pass may have room for a few.
    """

    BATCH = 64

    def __init__(self, queue: RequestQueue, loaded: set[str]) -> None:
        self._queue, self._loaded, self._unseen = queue, loaded, len(loaded)
        self._next: deque[Request] = deque()
        self._in_place = ExitStack()

    def put_in_place(self, scheduler: Scheduler) -> ExitStack:
        self._in_place.enter_context(wrap(scheduler, releases.SELECT_QUEUE, self._select))
        return self._in_place

    def _select(self, select: Inner[object]) -> object:
        if self._unseen and not self._next:
            wanted = min(self._unseen, self.BATCH)
            self._next.extend(self._first_loaded(wanted))
            self._unseen = self._unseen - wanted if len(self._next) == wanted else 0
        if self._next:
            return self
        self._in_place.close()  # The pass may go on through every request that is still loading.
        return select()

    def _first_loaded(self, count: int) -> Iterable[Request]:
        # A priority queue sorts itself as far as it is read, which is far if few requests are loaded.
        if 2 * self._unseen < len(heap := releases.heap_of(self._queue)):
            return heapq.nsmallest(count, [each for each in heap if each.request_id in self._loaded])
        return islice((each for each in self._queue if each.request_id in self._loaded), count)

    def peek_request(self) -> Request:
        return self._next[0]

    def pop_request(self) -> Request:
        request = self._next.popleft()
        if heap := releases.heap_of(self._queue):
            # `remove_request` would build the heap again. Each parent can take its child's place instead.
            at = heap.index(request)
            while at:
                heap[at], at = heap[(at - 1) // 2], (at - 1) // 2
            heap[0] = request
        if request is self._queue.peek_request():
            return self._queue.pop_request()
        self._queue.remove_request(request)
        return request


class LoadOrder:
    SEAMS = (
        *waiting.Unloading.SEAMS,
        *waiting.HOLDING_SEAMS,
        *releases.BLOCK_COUNT_SEAMS,
        f"{releases.SELECT_QUEUE}() | kv_holding_waiting",
        "_update_waiting_for_remote_kv(request)",
        "finished_recving_kv_req_ids",
        releases.HEAP,
        *members(QUEUE, "peek_request()", "pop_request()"),
        f"{MANAGER}.allocate_slots(request, num_new_tokens, num_new_computed_tokens, "
        "new_computed_blocks, num_lookahead_tokens, num_external_computed_tokens, delay_cache_blocks, ...)",
        *members(STATUS, _LOADING, "WAITING", "PREEMPTED"),
    )

    def __init__(
        self, scheduler: Scheduler, flight: Flight, unloading: waiting.Unloading, reserves: bool
    ) -> None:
        self._scheduler, self._flight, self._unloading = scheduler, flight, unloading
        self._reserves = reserves or not releases.reserves_for_loads(scheduler)
        self._reserved_for: WeakSet[Request] = WeakSet()
        self._left_waiting: set[str] = set()
        """Loaded requests that the scheduler has taken note of, but found no room for."""
        self._loaded_before_pass: set[str] = set()
        self._refused: Request | None = None
        self._free_at_refusal = 0

    def has_work(self) -> bool:
        scheduler = self._scheduler
        return bool(
            scheduler.finished_recving_kv_req_ids
            or self._left_waiting
            or (self._reserves and (scheduler.waiting or scheduler.skipped_waiting))
        )

    @contextmanager
    def serving_loaded_first(self) -> Iterator[None]:
        scheduler = self._scheduler
        self._loaded_before_pass = loaded = self._loaded()
        may_be_stuck = loaded and not (scheduler.running or self._flight.steps)
        with ExitStack() as wrappers:
            if loaded and not releases.serves_loaded_first(scheduler):
                wrappers.enter_context(
                    _LoadedFirst(scheduler.skipped_waiting, loaded).put_in_place(scheduler)
                )
            if may_be_stuck or self._reserves:
                wrappers.enter_context(wrap(scheduler.kv_cache_manager, "allocate_slots", self._allocate))
            yield
        if not may_be_stuck:
            self._refused = None

    def after_pass(self, batch: SchedulerOutput) -> None:
        noted = self._loaded_before_pass.difference(self._scheduler.finished_recving_kv_req_ids)
        requests = filter(None, map(self._scheduler.requests.get, noted))
        left = [request for request in requests if request.status.name in ("WAITING", "PREEMPTED")]
        refused, self._refused, self._loaded_before_pass = self._refused, None, set()
        for request in left:
            if not request.num_computed_tokens:
                self._unloading.take_blocks(request)
        self._left_waiting = {request.request_id for request in left if request.num_computed_tokens}
        if refused and refused.request_id in self._left_waiting and not batch.num_scheduled_tokens:
            self._make_room(refused)

    def _loaded(self) -> set[str]:
        """The ids of the requests whose KV has arrived, and which now wait only to be scheduled."""
        scheduler = self._scheduler
        left = filter(None, map(scheduler.requests.get, self._left_waiting))
        with_blocks = {
            each.request_id for each in left if each.num_computed_tokens and not each.is_finished()
        }
        return with_blocks.union(scheduler.finished_recving_kv_req_ids)

    def _allocate(
        self, allocate: Inner[KVCacheBlocks | None], request: Request, *args: Any, **kwargs: Any
    ) -> KVCacheBlocks | None:
        blocks = None
        if not (self._reserves and kwargs.get("delay_cache_blocks")):
            blocks = allocate(request, *args, **kwargs)
        elif self._has_room(
            request,
            kwargs["num_new_computed_tokens"] + kwargs["num_external_computed_tokens"],
            kwargs["new_computed_blocks"],
        ):
            self._reserved_for.add(request)
            blocks = allocate(request, *args, **kwargs)
        if blocks is None:
            self._refused, self._free_at_refusal = request, self._free_blocks()
        return blocks

    def _has_room(self, request: Request, computed: int, hit: KVCacheBlocks) -> bool:
        """Whether this load and the earlier ones can all finish. If not, they preempt each other for ever."""
        scheduler, loads = self._scheduler, self._reserved_for
        loads -= {r for r in loads if r.is_finished() or not 0 < r.num_computed_tokens < r.num_tokens}
        if not loads:
            return True
        reserved = sum(
            releases.blocks_needed(scheduler, r, r.num_computed_tokens, r.num_tokens) for r in loads
        )
        needed = releases.blocks_needed(scheduler, request, computed, request.num_tokens, hit=hit)
        return needed + reserved <= self._free_blocks()

    def _free_blocks(self) -> int:
        return self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def _make_room(self, refused: Request) -> None:
        scheduler, loaded = self._scheduler, self._loaded() - {refused.request_id}
        others = [request for request in releases.load_queue(scheduler) if request.request_id in loaded]
        # A connector can also return blocks at the end of the pass, as it builds its metadata.
        if (
            not others
            or self._free_blocks() > self._free_at_refusal
            or waiting.transfer_holds_blocks(scheduler)
        ):
            return
        # One whose load failed has nothing to lose, and one that cannot be computed here would fail.
        objection = state_of(scheduler, LocalPrefill).objection
        last = min(reversed(others), key=lambda r: (r.num_computed_tokens > 0, bool(objection(r, 0))))
        GIVEN_UP.record(
            "request %r gave up its blocks so that %r can run", last.request_id, refused.request_id
        )
        if last.status.name == _LOADING:
            scheduler._update_waiting_for_remote_kv(last)
            last.status = type(last.status)["PREEMPTED" if last.num_preemptions else "WAITING"]
        self._unloading.take_blocks(last)
        self._left_waiting.discard(last.request_id)


PATCH = rule(
    name="worker.load-deadlock",
    symptom="A decode server stops for good, with nothing running and its pool full of finished loads",
    upstream=(
        *links("pull", 45406),
        Cure("https://github.com/vllm-project/vllm/pull/57104"),
        Cure("https://github.com/vllm-project/vllm/pull/57841"),
    ),
    tested=VLLM.tested(">=0.18"),
    needs=("scheduler.negative-counter", "scheduler.ascend-copies", "worker.ascend-decode-only"),
    side=Side.DECODE,
)
