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
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Protocol

import wrapt

from kv_patches.engine.protocols import Request, SaveAnswer, Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import NULL_BLOCK
from kv_patches.runtime import Hook, members, own_class, state_of, wrap
from kv_patches.scheduler import releases
from kv_patches.transfer import saves
from kv_patches.transfer.stores.engine import JOB_SEAMS, LoadSpec, StoreJob, StoreMetadata, set_tables


class _StoreTracker(Protocol):
    req_id: str
    token_len: int


class StoreScheduler(Protocol):
    load_specs: dict[str, LoadSpec]
    _request_trackers: dict[str, _StoreTracker]


class StoreConnector(Protocol):
    connector_scheduler: StoreScheduler

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> object: ...


_MakeJob = Callable[..., StoreJob | None]
_planning: ContextVar[tuple[Scheduler, SchedulerOutput] | None] = ContextVar("planning", default=None)
"""The step whose jobs are being made. The function that makes them is static, and is told of no step."""


class StoreSteps:
    def __init__(self, scheduler: Scheduler, store: StoreScheduler, by_layer: bool = False) -> None:
        """A store that moves KV `by_layer` has other uses for its counts and tables, which stay its own."""
        self._scheduler, self._store, self._by_layer = scheduler, store, by_layer
        self._admitted: set[str] = set()
        self._preempted: set[str] | None = getattr(store, "_preempted_req_ids", None)
        wrap(store, "get_num_new_matched_tokens", _match)
        wrap(store, "update_state_after_alloc", self._admit)
        wrap(store, "build_connector_meta", self._build)
        for name in ("request_finished", "request_finished_all_groups"):
            if hasattr(store, name):
                wrap(store, name, self._finish)

    def _admit(self, admit: Callable[[Request], None], request: Request) -> None:
        self._admitted.add(request.request_id)
        admit(request)

    def _finish(self, finish: Callable[[Request], SaveAnswer], request: Request) -> SaveAnswer:
        return finish(request) if request.request_id in self._store._request_trackers else (False, None)

    def _build(
        self, build: Callable[[SchedulerOutput], StoreMetadata], scheduler_output: SchedulerOutput
    ) -> StoreMetadata:
        step, hits = scheduler_output, self._store.load_specs
        if hits:
            for name in [name for name, hit in hits.items() if not (hit.can_load and name in self._admitted)]:
                del hits[name]
        if self._admitted:
            step = self._with_resumptions(step)
        if self._by_layer:
            return build(step)
        metadata = self._plan(build, step)
        if hits:
            # A consumer passes over the requests that resume, but not over those that sit a step out.
            metadata.requests += self._plan(build, _emptied(step)).requests
        return metadata

    def _with_resumptions(self, step: SchedulerOutput) -> SchedulerOutput:
        admitted, self._admitted = self._admitted, set()
        if self._preempted is not None:
            # The V2 runner gets a request that resumes as a new one.
            self._preempted -= {new.req_id for new in step.scheduled_new_reqs}
            self._preempted |= set(releases.resumed_requests(step.scheduled_cached_reqs))
        preempted = step.preempted_req_ids
        if not preempted or preempted.isdisjoint(admitted):
            return step
        # A cache reset preempts between two steps. The connector would forget the admission that followed.
        for request_id in preempted & admitted:
            self._store._request_trackers.pop(request_id, None)
        step = copy.copy(step)
        step.preempted_req_ids = preempted - admitted
        return step

    def _plan(
        self, build: Callable[[SchedulerOutput], StoreMetadata], step: SchedulerOutput
    ) -> StoreMetadata:
        token = _planning.set((self._scheduler, step))
        try:
            return build(step)
        finally:
            _planning.reset(token)


def _match(match: Callable[[Request], object], request: Request) -> object:
    """Where a request lacks the field, the scheduler itself declines the hit."""
    return (0, False) if vars(request).get("skip_reading_prefix_cache") else match(request)


def _emptied(step: SchedulerOutput) -> SchedulerOutput:
    empty: SchedulerOutput = type(step).make_empty()  # type: ignore[attr-defined]
    empty.preempted_req_ids = set()
    return empty


def _make_job(
    make: _MakeJob, _: None, tracker: _StoreTracker, *args: object, **options: object
) -> StoreJob | None:
    if (planning := _planning.get()) is None:
        return make(tracker, *args, **options)
    scheduler, step = planning
    if not (scheduled := step.num_scheduled_tokens.get(tracker.req_id)):
        return make(tracker, *args, **options | {"skip_save": True})
    # Its count takes in drafts, and does not go back after a failed load.
    request, counted = scheduler.requests[tracker.req_id], tracker.token_len
    tracker.token_len = min(counted, request.num_computed_tokens + scheduled, request.num_tokens)
    job = make(tracker, *args, **options)
    tracker.token_len = counted
    passed = state_of(tracker, _passed_states)
    passed.update(_states_left_behind(scheduler, request.num_computed_tokens, scheduled))
    if job is not None and job.can_save:
        tables = scheduler.kv_cache_manager.get_block_ids(tracker.req_id)
        for group, index in passed:
            tables[group][index] = NULL_BLOCK
        set_tables(job, tables)
    return job


def _passed_states(tracker: _StoreTracker) -> set[tuple[int, int]]:
    return set()


def _states_left_behind(scheduler: Scheduler, start: int, count: int) -> Iterator[tuple[int, int]]:
    """A chunk that starts within a block and ends past it leaves that block with its old state."""
    for index, group in enumerate(scheduler.kv_cache_manager.coordinator.single_type_managers):
        block, offset = divmod(start, group.block_size)
        if offset and offset + count > group.block_size and releases.is_kind(group, "Mamba"):
            yield index, block


class _WithoutLastToken(wrapt.ObjectProxy):  # type: ignore[type-arg]
    @property
    def num_tokens(self) -> int:
        return int(self.__wrapped__.num_tokens) - 1

    @property
    def prompt_token_ids(self) -> Any:
        return self.__wrapped__.prompt_token_ids[: self.num_tokens]


def end_hits_on_a_block(scheduler: Scheduler, store: StoreScheduler, cuts_a_block: bool) -> None:
    """The last token is always computed. Stock finds a hit that includes it, and then cuts the hit short.

    It cuts a block or one token. What is left needs a recurrent state that the store has not been asked for,
    and may need an earlier block of a window.
    """
    size, groups = min(releases.block_sizes(scheduler)), releases.window_groups(scheduler).values()

    def needs_more(length: int) -> bool:
        return cuts_a_block or any(
            releases.is_kind(group, "Mamba")
            or group.get_num_skipped_tokens(length - 1) // group.block_size
            < group.get_num_skipped_tokens(length) // group.block_size
            for group in groups
        )

    def match(look_up: Callable[[object], object], request: Request) -> object:
        if size == 1 or request.num_tokens % size or not needs_more(request.num_tokens):
            return look_up(request)
        # With one token fewer, a hit that is a whole number of blocks is never cut.
        return look_up(_WithoutLastToken(request))

    if groups:
        wrap(store, "get_num_new_matched_tokens", match)


def hooks(
    connector: str, store: str, start: Callable[[Scheduler, StoreConnector], None], *seams: str
) -> tuple[Hook, ...]:
    """`connector` and its scheduler's half `store` are each "module:Name". `start` makes the `StoreSteps`."""
    module, _, name = store.partition(":")

    def apply(imported: ModuleType) -> None:
        wrap(own_class(imported, "ReqMeta"), "from_request_tracker", _make_job)

    of_scheduler = (
        f"{connector}.connector_scheduler",
        "Scheduler.requests",
        f"{releases.MANAGER}.get_block_ids(request_id)",
        *members(releases.REQUEST, "request_id", "num_computed_tokens", "num_tokens", "prompt_token_ids"),
        *members(
            f"{releases.OUTPUT}:SchedulerOutput", "num_scheduled_tokens", "preempted_req_ids", "make_empty()"
        ),
        f"{releases.REQUEST}.skip_reading_prefix_cache | {releases.REQUEST}.skip_reading_external_kv",
        *releases.WINDOW_SEAMS,
    )
    of_store = (
        *JOB_SEAMS,
        "ReqMeta.from_request_tracker(tracker, ...)",
        *members("RequestTracker", "req_id", "token_len"),
        "LoadSpec.can_load",
        *members(
            name,
            "get_num_new_matched_tokens(request, ...)",
            "update_state_after_alloc(request, ...)",
            "build_connector_meta(scheduler_output)",
            "_request_trackers",
        ),
        f"{name}._preempted_req_ids | {name}.load_specs",
        f"{name}.request_finished_all_groups(request, ...) | {name}.request_finished(request, ...) | {name}",
        f"{name}.load_specs",
        *seams,
    )
    return saves.scheduler_hook(connector, start, of_scheduler), Hook(module, apply, of_store)
