"""Symptom: with vLLM's own `LMCacheMPConnector`, the LMCache server stores wrong KV, or keeps chunks locked.

Cause: the connector keeps its own block table and its own count of computed tokens, and goes by its own
lookup, whoever loads the request. The server reads a save's blocks whenever it gets to them.

Rules:
1. Each admission starts from a new lookup and from the request's real blocks.
2. The connector loads only what the scheduler gives it to load. A lookup that ends in no load, also that of
   a request which leaves the queue, frees its locks, under the salt that it took them with.
3. A save names only computed tokens, in blocks that the request still holds. It waits for a later step
   while they rest on another connector's synchronous load, which may have failed.
4. A save holds its blocks, as `transfer/saves.py` says.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Protocol

from kv_patches.engine.protocols import KVCacheBlocks, Request, Result, Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import NULL_BLOCK, SaveHolds
from kv_patches.runtime import VLLM, Hook, Message, Patch, Sign, defines, members, mentions, state_of, wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.waiting import Offer
from kv_patches.transfer import cache_hits, saves
from kv_patches.transfer.stores import sync_loads

_MODULE = f"{releases.CONNECTORS}.lmcache_mp_connector"


class _Tracker(Protocol):
    state: Enum
    allocated_block_ids: list[int]
    num_stored_blocks: int
    num_vllm_hit_blocks: int
    num_lmcache_hit_blocks: int


class _Operation(Protocol):
    block_ids: list[int]
    start: int
    end: int


class _RequestOperation(Protocol):
    request_id: str
    direction: str
    op: _Operation


class _Operations(Protocol):
    requests: list[_RequestOperation]


class _StoreFuture(Protocol):
    def query(self) -> bool: ...


class _WorkerAdapter(Protocol):
    store_futures: dict[str, _StoreFuture | tuple[_StoreFuture, object]]


class _MultiprocessConnector(Protocol):
    vllm_block_size: int
    request_trackers: dict[str, _Tracker]
    scheduler_adapter: Any
    worker_adapter: _WorkerAdapter

    def _get_or_create_request_tracker(self, request: Request) -> _Tracker: ...
    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> Offer: ...
    def _get_connector_metadata(self) -> _Operations: ...
    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None: ...
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> _Operations: ...


def _is_looking_up(tracker: _Tracker) -> bool:
    return tracker.state.name == "PREFETCHING"


class LMCacheRequests:
    """The first three rules, for one scheduler."""

    def __init__(self, scheduler: Scheduler, connector: _MultiprocessConnector) -> None:
        self._scheduler, self._connector = scheduler, connector
        self._has_window = bool(releases.window_groups(scheduler))
        self._awaiting_lookup: set[Request] = set()
        self._left_during_lookup: list[Request] = []
        self._doubtful: set[str] = set()
        if scheduler.connector is not connector:
            sync_loads.SyncLoads(scheduler, connector, self._doubt, self._saved_tables)
        wrap(connector, "get_num_new_matched_tokens", self._offer)
        wrap(connector, "update_state_after_alloc", self._admit)
        wrap(connector, "request_finished", self._finish)
        wrap(connector, "build_connector_meta", self._build)
        saves.allocations(scheduler, connector)
        # Older versions of the package have no salt, or do not free locks.
        free = getattr(connector.scheduler_adapter, "free_lookup_locks", None)
        if free and "cache_salt" in inspect.signature(free).parameters:
            wrap(connector.scheduler_adapter, "free_lookup_locks", self._free_under_salt)

    def _free_under_salt(self, free: Callable[..., None], *args: object, **kwargs: Any) -> None:
        """From 0.20 a lookup has the request's salt, and this call does not."""
        tracker = self._connector.request_trackers.get(kwargs.get("request_id", ""))
        free(*args, **{"cache_salt": vars(tracker).get("cache_salt", "") if tracker else "", **kwargs})

    def _offer(
        self, match: Callable[[Request, int], Offer], request: Request, num_computed_tokens: int
    ) -> Offer:
        trackers = self._connector.request_trackers
        if (tracker := trackers.get(request.request_id)) and not _is_looking_up(tracker):
            del trackers[request.request_id]  # It has lost its blocks, as after a failed load.
        if cache_hits.computes_whole_prompt(request):
            self._connector._get_or_create_request_tracker(request)
            return 0, False
        tokens, is_async = match(request, num_computed_tokens)
        if tokens is None:
            self._awaiting_lookup.add(request)
        else:
            self._awaiting_lookup.discard(request)
        return tokens, is_async

    def _admit(
        self,
        admit: Callable[[Request, KVCacheBlocks, int], None],
        request: Request,
        blocks: KVCacheBlocks,
        num_external_tokens: int,
    ) -> None:
        tracker = self._connector.request_trackers[request.request_id]
        if not num_external_tokens and _is_looking_up(tracker):
            # The connector then takes the hit for vLLM's own, loads nothing, and frees every lock.
            tracker.num_vllm_hit_blocks = max(tracker.num_vllm_hit_blocks, tracker.num_lmcache_hit_blocks)
        # Up to 0.25 MultiConnector gives no blocks to a child that does not load.
        tracker.allocated_block_ids.clear()
        admit(request, self._scheduler.kv_cache_manager.get_blocks(request.request_id), num_external_tokens)

    def _finish(self, finish: Callable[[Request], Result], request: Request) -> Result:
        tracker = self._connector._get_or_create_request_tracker(request)
        if request in self._awaiting_lookup:
            self._left_during_lookup.append(request)
        elif _is_looking_up(tracker):
            self._free_locks(request)
        return finish(request)

    def _free_locks(self, request: Request) -> None:
        no_blocks = self._scheduler.kv_cache_manager.empty_kv_cache_blocks
        self._connector.update_state_after_alloc(request, no_blocks, 0)

    def _end_lookups(self) -> None:
        """Frees the locks of requests that left during their lookup, once its result names the chunks."""
        left, self._left_during_lookup = self._left_during_lookup, []
        for request in left:
            if self._scheduler.requests.get(request.request_id, request) is not request:
                self._awaiting_lookup.discard(request)  # A new request has its id, and with it the lookup.
                continue
            if self._connector.get_num_new_matched_tokens(request, 0)[0] is None:
                self._left_during_lookup.append(request)
            else:
                self._free_locks(request)
            del self._connector.request_trackers[request.request_id]

    def _build(
        self, build: Callable[[SchedulerOutput], _Operations], scheduler_output: SchedulerOutput
    ) -> _Operations:
        if self._left_during_lookup:
            self._end_lookups()
        metadata = build(scheduler_output)
        if metadata.requests:
            metadata.requests = self._without_unsound_saves(metadata.requests, scheduler_output)
            self._doubtful.clear()
        return metadata

    def _saved_tables(self, job: _RequestOperation) -> Sequence[list[int]]:
        return (
            self._scheduler.kv_cache_manager.get_block_ids(job.request_id) if job.direction == "STORE" else ()
        )

    def _doubt(self, job: _RequestOperation, cause: sync_loads.LoadingStep) -> None:
        self._doubtful.add(job.request_id)

    def _without_unsound_saves(
        self, jobs: list[_RequestOperation], step: SchedulerOutput
    ) -> list[_RequestOperation]:
        kept, requests, scheduled = [], self._scheduler.requests, step.num_scheduled_tokens
        for job in jobs:
            name = job.request_id
            if job.direction != "STORE":
                kept.append(job)
            elif job.op.end > requests[name].num_computed_tokens + scheduled[name] or name in self._doubtful:
                self._leave_for_a_later_step(job)
            elif self._has_window and self._has_left_window(job):
                saves.SKIPPED.record("blocks of request %r have left its window", name)
            else:
                kept.append(job)
        return kept

    def _leave_for_a_later_step(self, save: _RequestOperation) -> None:
        tracker = self._connector.request_trackers[save.request_id]
        tracker.num_stored_blocks = save.op.start // self._connector.vllm_block_size

    def _has_left_window(self, save: _RequestOperation) -> bool:
        size, [table, *_] = self._connector.vllm_block_size, self._saved_tables(save)
        return NULL_BLOCK in table[save.op.start // size : save.op.end // size]


class LMCacheHolds(SaveHolds):
    """The fourth rule, for one worker. The adapter keeps only a request's latest future."""

    def __init__(self, connector: _MultiprocessConnector) -> None:
        super().__init__()
        self._connector = connector
        wrap(connector, "wait_for_save", self._hold)

    def _hold(self, submit: Callable[[], None]) -> None:
        submit()
        futures = self._connector.worker_adapter.store_futures
        stores = [
            each for each in self._connector._get_connector_metadata().requests if each.direction == "STORE"
        ]
        for each in stores:
            # Some adapters keep one future for the whole batch, under its first request, in a pair.
            if entry := futures.get(each.request_id) or futures.get(stores[0].request_id):
                future = entry[0] if isinstance(entry, tuple) else entry
                self.watch(each.request_id, each.op.block_ids, functools.partial(self._is_over, future))

    def _is_over(self, future: _StoreFuture) -> bool:
        """An adapter that has a heartbeat gives up its saves when the server stops answering."""
        return future.query() or not getattr(self._connector.worker_adapter, "is_healthy", True)


def _holds_of(connector: _MultiprocessConnector) -> SaveHolds:
    return state_of(connector, LMCacheHolds)


def _hooks(name: str, when: Sign) -> tuple[Hook, ...]:
    connector = f"{_MODULE}:{name}"
    seams = (
        *members(
            connector,
            "get_num_new_matched_tokens(request, num_computed_tokens)",
            "update_state_after_alloc(request, blocks, num_external_tokens)",
            "request_finished(request, ...)",
            "_get_or_create_request_tracker(request)",
            "request_trackers",
            "scheduler_adapter",
            "vllm_block_size",
        ),
        *members(f"{_MODULE}:LMCacheMPRequestTracker", "state", "allocated_block_ids", "num_stored_blocks"),
        *members(f"{_MODULE}:LMCacheMPRequestTracker", "num_vllm_hit_blocks", "num_lmcache_hit_blocks"),
        *members(f"{_MODULE}:LMCacheMPRequestMetadata", "request_id", "direction", "op"),
        f"{_MODULE}:LMCacheMPRequestState.PREFETCHING",
        f"{_MODULE}:LMCacheMPConnectorMetadata.requests",
        *members(
            releases.MANAGER, "get_blocks(request_id)", "get_block_ids(request_id)", "empty_kv_cache_blocks"
        ),
        *cache_hits.SEAMS,
        *sync_loads.SEAMS,
        *releases.WINDOW_SEAMS,
    )
    worker = members(name, "worker_adapter", "wait_for_save()", "_get_connector_metadata()")
    return (
        saves.scheduler_hook(connector, LMCacheRequests, seams, when),
        saves.sessions_hook(connector, when),
        *saves.worker_hooks(connector, _holds_of, when, worker),
    )


# From 0.22 the first name is that of the `lmcache` package's connector, if it has one.
_IS_FALLBACK = defines(f"{_MODULE}:LMCacheMPConnectorUpstream")

PATCH = Patch(
    name="worker.lmcache-mp",
    symptom="With vLLM's own LMCacheMPConnector, wrong KV is stored under a key, or chunks stay locked",
    upstream=releases.links("pull", 47505),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={
        "its connector is a copy of the lmcache package's, which waits for a preempted request's saves": (
            mentions(_MODULE, "need_flush_before_forward")
        )
    },
    needs=("worker.block-ownership",),
    hooks=(*_hooks("LMCacheMPConnector", ~_IS_FALLBACK), *_hooks("LMCacheMPConnectorUpstream", _IS_FALLBACK)),
    connector="LMCacheMPConnector",
    cause="A request that asked for its count of cached tokens left before its lookup",
    messages=(Message("Request tracker for request_id ... not found", within="in request_finished"),),
)
