"""Keeps a store connector's picture of each step equal to the scheduler's.

The connector has its own copy of each request's block table, token count and state, and these drift.

1. A save covers only tokens that are computed by the end of its step. A request that the step does not
   run saves nothing, and only a request that has been given to save is held when it finishes.
2. A save reads the request's block table as it is in that step.
3. A hit counts only if the scheduler has taken it in this step. One that it has taken is loaded.
   A request that may not read the prefix cache, as for prompt logprobs, has no hit in the store either.
4. A request has resumed when the step says so, even in the step that announces its preemption.
5. A window or a recurrent state is stored for the end of a block, so a hit ends there, or needs nothing
   more than one that does. A state is saved only if a step has ended there.
"""

import copy
from collections.abc import Iterator
from contextvars import ContextVar

from kv_patches.engine.children import is_kind
from kv_patches.engine.protocols import Request, SaveAnswer, Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import NULL_BLOCK
from kv_patches.runtime import Forwarder, Inner, state_of
from kv_patches.scheduler.releases import block_sizes, resumed_requests, window_groups
from kv_patches.transfer.stores import releases
from kv_patches.transfer.stores.protocols import StoreJob, StoreMetadata, StoreScheduler, StoreTracker

_planning: ContextVar[tuple["StoreSteps", SchedulerOutput] | None] = ContextVar("planning", default=None)
"""The step whose jobs are being made. The function that makes them is static, and is told of no step."""


class StoreSteps:
    def __init__(self, store: StoreScheduler, scheduler: Scheduler) -> None:
        self._scheduler, self._store = scheduler, store
        self._by_layer = releases.moves_layers(store)
        self._preempted = releases.preempted_requests(store)
        self._admitted: set[str] = set()
        self._states = {at: each for at, each in window_groups(scheduler).items() if is_kind(each, "Mamba")}

    def match(self, match: Inner[object], request: Request) -> object:
        return (0, False) if releases.forbids_hits(request) else match(request)

    def admit(self, admit: Inner[None], request: Request) -> None:
        self._admitted.add(request.request_id)
        admit(request)

    def finish(self, finish: Inner[SaveAnswer], request: Request) -> SaveAnswer:
        return finish(request) if request.request_id in self._store._request_trackers else (False, None)

    def build(self, build: Inner[StoreMetadata], scheduler_output: SchedulerOutput) -> StoreMetadata:
        step, hits = scheduler_output, self._store.load_specs
        if hits:
            for name in [name for name, hit in hits.items() if not (hit.can_load and name in self._admitted)]:
                del hits[name]
        if self._admitted:
            step = self._with_resumptions(step)
        if self._by_layer:  # Such a store has other uses for its counts and tables, which stay its own.
            return build(step)
        metadata = self._plan(build, step)
        if hits:
            # A consumer passes over the requests that resume, but not over those that sit a step out.
            empty = type(step).make_empty()  # type: ignore[attr-defined]
            empty.preempted_req_ids = set()
            metadata.requests += self._plan(build, empty).requests
        return metadata

    def _with_resumptions(self, step: SchedulerOutput) -> SchedulerOutput:
        admitted, self._admitted = self._admitted, set()
        if self._preempted is not None:
            # The V2 runner gets a request that resumes as a new one.
            self._preempted -= {new.req_id for new in step.scheduled_new_reqs}
            self._preempted |= set(resumed_requests(step.scheduled_cached_reqs))
        preempted = step.preempted_req_ids
        if not preempted or preempted.isdisjoint(admitted):
            return step
        # A cache reset preempts between two steps. The connector would forget the admission that followed.
        for request_id in preempted & admitted:
            self._store._request_trackers.pop(request_id, None)
        step = copy.copy(step)
        step.preempted_req_ids = preempted - admitted
        return step

    def _plan(self, build: Inner[StoreMetadata], step: SchedulerOutput) -> StoreMetadata:
        token = _planning.set((self, step))
        try:
            return build(step)
        finally:
            _planning.reset(token)

    def _states_left_behind(self, start: int, count: int) -> Iterator[tuple[int, int]]:
        """A chunk that starts within a block and ends past it leaves that block with its old state."""
        for index, group in self._states.items():
            block, offset = divmod(start, group.block_size)
            if offset and offset + count > group.block_size:
                yield index, block


def make_job(
    make: Inner[StoreJob | None], _: None, tracker: StoreTracker, *args: object, **options: object
) -> StoreJob | None:
    if (planning := _planning.get()) is None:
        return make(tracker, *args, **options)
    steps, step = planning
    if not (scheduled := step.num_scheduled_tokens.get(tracker.req_id)):
        return make(tracker, *args, **options | {"skip_save": True})
    # Its count takes in drafts, and does not go back after a failed load.
    request, counted = steps._scheduler.requests[tracker.req_id], tracker.token_len
    tracker.token_len = min(counted, request.num_computed_tokens + scheduled, request.num_tokens)
    job = make(tracker, *args, **options)
    tracker.token_len = counted
    passed = state_of(tracker, _passed_states) if steps._states else set()
    if steps._states:
        passed.update(steps._states_left_behind(request.num_computed_tokens, scheduled))
    if job is not None and job.can_save:
        tables = steps._scheduler.kv_cache_manager.get_block_ids(tracker.req_id)
        for group, index in passed:
            tables[group][index] = NULL_BLOCK
        releases.set_tables(job, tables)
    return job


def _passed_states(tracker: StoreTracker) -> set[tuple[int, int]]:
    return set()


class _WithoutLastToken(Forwarder):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.num_tokens = request.num_tokens - 1

    @property
    def prompt_token_ids(self) -> object:
        return self._target.prompt_token_ids[: self.num_tokens]  # type: ignore[attr-defined]


class WholeHits:
    """The last token is always computed. Stock finds a hit that includes it, and then cuts the hit short.

    It cuts a block or one token. What is left needs a recurrent state that the store has not been asked for,
    and may need an earlier block of a window.
    """

    def __init__(self, scheduler: Scheduler, cuts_a_block: bool) -> None:
        self._size, self._groups = min(block_sizes(scheduler)), window_groups(scheduler).values()
        self._cuts_a_block = cuts_a_block

    def match(self, look_up: Inner[object], request: Request) -> object:
        if self._size == 1 or request.num_tokens % self._size or not self._needs_more(request.num_tokens):
            return look_up(request)
        # With one token fewer, a hit that is a whole number of blocks is never cut.
        return look_up(_WithoutLastToken(request))

    def _needs_more(self, length: int) -> bool:
        return self._cuts_a_block or any(
            is_kind(group, "Mamba")
            or group.get_num_skipped_tokens(length - 1) // group.block_size
            < group.get_num_skipped_tokens(length) // group.block_size
            for group in self._groups
        )
