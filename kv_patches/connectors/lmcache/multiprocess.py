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
from collections.abc import Sequence
from typing import Any

from kv_patches.connectors.lmcache import releases
from kv_patches.engine.addresses import links
from kv_patches.engine.protocols import KVCacheBlocks, Request, Result, Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import NULL_BLOCK, SaveHolds
from kv_patches.runtime import VLLM, Inner, Message, Patch, state_of
from kv_patches.scheduler.releases import window_groups
from kv_patches.scheduler.waiting import Offer
from kv_patches.transfer import saves
from kv_patches.transfer.releases import computes_whole_prompt
from kv_patches.transfer.stores.sync_loads import LoadingSteps


def _is_looking_up(tracker: Any) -> bool:
    return tracker.state.name == "PREFETCHING"


class LMCacheRequests:
    """The first three rules, for one scheduler."""

    def __init__(self, connector: Any, scheduler: Scheduler) -> None:
        self._scheduler, self._connector = scheduler, connector
        self._has_window, self._steps = bool(window_groups(scheduler)), state_of(scheduler, LoadingSteps)
        self._awaiting_lookup: set[Request] = set()
        self._left_during_lookup: list[Request] = []

    def free_under_salt(self, free: Inner[None], *args: object, **kwargs: Any) -> None:
        """From 0.20 a lookup has the request's salt, and this call does not."""
        tracker = self._connector.request_trackers.get(kwargs.get("request_id", ""))
        free(*args, **{"cache_salt": releases.salt_of(tracker), **kwargs})

    def offer(self, match: Inner[Offer], request: Request, num_computed_tokens: int) -> Offer:
        trackers = self._connector.request_trackers
        if (tracker := trackers.get(request.request_id)) and not _is_looking_up(tracker):
            del trackers[request.request_id]  # It has lost its blocks, as after a failed load.
        if computes_whole_prompt(request):
            self._connector._get_or_create_request_tracker(request)
            return 0, False
        tokens, is_async = match(request, num_computed_tokens)
        if tokens is None:
            self._awaiting_lookup.add(request)
        else:
            self._awaiting_lookup.discard(request)
        return tokens, is_async

    def admit(
        self, admit: Inner[None], request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        tracker = self._connector.request_trackers[request.request_id]
        if not num_external_tokens and _is_looking_up(tracker):
            # The connector then takes the hit for vLLM's own, loads nothing, and frees every lock.
            tracker.num_vllm_hit_blocks = max(tracker.num_vllm_hit_blocks, tracker.num_lmcache_hit_blocks)
        # Up to 0.25 MultiConnector gives no blocks to a child that does not load.
        tracker.allocated_block_ids.clear()
        admit(request, self._scheduler.kv_cache_manager.get_blocks(request.request_id), num_external_tokens)

    def finish(self, finish: Inner[Result], request: Request) -> Result:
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

    def build(self, build: Inner[Any], scheduler_output: SchedulerOutput) -> object:
        if self._left_during_lookup:
            self._end_lookups()
        metadata, step = build(scheduler_output), scheduler_output
        doubtful = {
            job.request_id for job, _ in self._steps.doubtful(step, metadata.requests, self._saved_tables)
        }
        metadata.requests = [
            job
            for job in metadata.requests
            if job.direction != "STORE" or self._may_save(job, step, doubtful)
        ]
        return metadata

    def _saved_tables(self, job: Any) -> Sequence[list[int]]:
        return (
            self._scheduler.kv_cache_manager.get_block_ids(job.request_id) if job.direction == "STORE" else ()
        )

    def _may_save(self, save: Any, step: SchedulerOutput, doubtful: set[str]) -> bool:
        name, size = save.request_id, self._connector.vllm_block_size
        computed = self._scheduler.requests[name].num_computed_tokens + step.num_scheduled_tokens[name]
        if save.op.end > computed or name in doubtful:
            # A later step saves it.
            self._connector.request_trackers[name].num_stored_blocks = save.op.start // size
            return False
        if (
            self._has_window
            and NULL_BLOCK in self._saved_tables(save)[0][save.op.start // size : save.op.end // size]
        ):
            saves.SKIPPED.record("blocks of request %r have left its window", name)
            return False
        return True


def salted_locks(adapter: object, connector: object) -> LMCacheRequests | None:
    return state_of(connector, LMCacheRequests) if releases.frees_by_salt(adapter) else None


class LMCacheHolds(SaveHolds):
    """The fourth rule, for one worker. The adapter keeps only a request's latest future."""

    def __init__(self, connector: Any) -> None:
        super().__init__()
        self._connector = connector

    def hold(self, submit: Inner[None]) -> None:
        submit()
        adapter, jobs = self._connector.worker_adapter, self._connector._get_connector_metadata().requests
        stores = [each for each in jobs if each.direction == "STORE"]
        for each in stores:
            if future := releases.future_of(adapter, each.request_id, stores[0].request_id):
                self.watch(
                    each.request_id, each.op.block_ids, functools.partial(releases.is_over, adapter, future)
                )


PATCH = Patch(
    name="worker.lmcache-mp",
    symptom="With vLLM's own LMCacheMPConnector, wrong KV is stored under a key, or chunks stay locked",
    upstream=links("pull", 47505),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.36"),
    not_needed={
        "its connector is a copy of the lmcache package's, which waits for a preempted request's saves": (
            releases.IS_THE_PACKAGES
        )
    },
    needs=("worker.block-ownership",),
    connector="LMCacheMPConnector",
    cause="A request that asked for its count of cached tokens left before its lookup",
    messages=(Message("Request tracker for request_id ... not found", within="in request_finished"),),
)
