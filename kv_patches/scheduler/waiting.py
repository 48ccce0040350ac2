"""Rules that keep waiting requests from waiting for ever. Each class opens with its fault."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Protocol
from weakref import WeakKeyDictionary

from kv_patches.engine.protocols import OutputsByClient, Request, Scheduler, SchedulerOutput
from kv_patches.runtime import (
    ASCEND,
    VLLM,
    Cure,
    Hook,
    Intervention,
    Message,
    Patch,
    Side,
    defines,
    members,
    mentions,
    own_class,
    state_of,
    wrap,
)
from kv_patches.scheduler import proved, releases
from kv_patches.scheduler.attach import rule
from kv_patches.scheduler.flight import Flight
from kv_patches.scheduler.held_transfers import blocks_left_behind
from kv_patches.scheduler.request_errors import RequestErrors

STALLS = Intervention(
    "overlap_pauses", "Times that steps stopped overlapping so that a request could progress"
)

_QUEUE_SEAMS = (f"{releases.QUEUE}.prepend_request(request)", f"{releases.QUEUE}.remove_request(request)")

_FAILING_SEAMS = (*RequestErrors.SEAMS, *releases.CHILDREN_SEAMS, "vllm.config.model:ModelConfig.runner_type")
_CANNOT_START_AGAIN = (
    "the KV of this request has to be computed again, and a restart is not proved safe with this server's "
    "KV connector. Send the request again"
)

Offer = tuple[int | None, bool]
"""The tokens that a connector can load, and whether it loads them asynchronously."""

MOST_LOADS = 5
"""How often a request is loaded, if its loads keep failing and its connector's offers cannot be declined."""


class Unloading:
    """Takes the blocks of a waiting request, which then computes its tokens itself.

    Its next offer is declined, where the connector is proved to bear that: some offer a load again and
    never start it, and one that failed could fail for ever. Any other connector's offer is taken, as on
    stock, so the request can be loaded again. `has_failed_too_often` puts an end to that.
    With a connector that is not proved to bear the loss of a request's blocks, the request fails.
    """

    SEAMS = (
        *releases.WAITING_SEAMS,
        *_QUEUE_SEAMS,
        f"{releases.CONNECTOR}.get_num_new_matched_tokens(request, ...)",
        f"{releases.CONNECTOR}.update_state_after_alloc(request, blocks, num_external_tokens)",
        f"{releases.STATUS}.RUNNING",
        *_FAILING_SEAMS,
    )

    def __init__(self, scheduler: Scheduler) -> None:
        self.without_load: set[Request] = set()
        """Until each is running again."""
        self._scheduler = scheduler
        self._later_loads: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    def has_failed_too_often(self, request: Request) -> bool:
        """Whether this failed load was the request's last try. An embedding has no last try."""
        is_pooling = self._scheduler.vllm_config.model_config.runner_type == "pooling"
        return self._later_loads.get(request, 0) + 1 >= MOST_LOADS and not is_pooling

    def take_blocks(self, request: Request) -> None:
        """Takes a request's blocks, or fails it if it may not restart. It must have no transfer under way."""
        scheduler = self._scheduler
        if request.num_computed_tokens and scheduler.connector is not None:
            if not proved.may_start_again(scheduler):
                state_of(scheduler, RequestErrors).fail(request, _CANNOT_START_AGAIN)
                return
            self.without_load.add(request)
        releases.free_blocks_and_reservation(scheduler, request)
        releases.set_computed(scheduler, request, 0)
        # This queue is served first, so there it would stand in the way of those that hold blocks.
        queue = releases.load_queue(scheduler)
        if any(each is request for each in queue):
            queue.remove_request(request)
            scheduler.waiting.prepend_request(request)

    @contextmanager
    def declining_loads(self) -> Iterator[None]:
        connector = self._scheduler.connector
        with ExitStack() as wrappers:
            for leaf in releases.leaf_connectors(connector):
                if proved.is_among(leaf, proved.DECLINED):
                    wrappers.enter_context(wrap(leaf, "get_num_new_matched_tokens", self._decline))
            wrappers.enter_context(wrap(connector, "update_state_after_alloc", self._count_load))
            yield
        self.without_load -= {r for r in self.without_load if r.status.name == "RUNNING" or r.is_finished()}

    def _decline(self, match: Callable[[Request], Offer], request: Request) -> Offer:
        offer = match(request)
        return (0, False) if offer[0] and request in self.without_load else offer

    def _count_load(
        self,
        admit: Callable[[Request, object, int], None],
        request: Request,
        blocks: object,
        num_external_tokens: int,
    ) -> None:
        if num_external_tokens and request in self.without_load:
            self._later_loads[request] = self._later_loads.get(request, 0) + 1
        return admit(request, blocks, num_external_tokens)


HOLDING_SEAMS = (
    "Scheduler.finished_recving_kv_req_ids",
    f"{releases.STATUS}.WAITING_FOR_REMOTE_KVS",
    f"{releases.MANAGER}.get_blocks(request_id)",
    f"{releases.POOL}.blocks",
    *members("vllm.v1.core.kv_cache_utils:KVCacheBlock", "ref_cnt", "is_null"),
)


def transfer_holds_blocks(scheduler: Scheduler) -> bool:
    """Whether the end of a transfer may yet free some blocks, so that a server at rest is in no deadlock."""
    requests, manager = scheduler.requests, scheduler.kv_cache_manager
    loading = requests.keys() - scheduler.finished_recving_kv_req_ids
    # A finished request is still known while a transfer holds its blocks.
    if any(each.is_finished() for each in requests.values()) or any(
        requests[name].status.name == "WAITING_FOR_REMOTE_KVS" for name in loading
    ):
        return True
    # Stores and offloading connectors take their own references on the blocks that they save.
    lists = (
        *(group for name in requests for group in manager.get_blocks(name).blocks),
        *releases.deferred_by_engine(scheduler),
        *state_of(scheduler, blocks_left_behind).values(),  # Their writer may never end.
    )
    known = {id(block) for blocks in lists for block in blocks}
    return any(b.ref_cnt and not b.is_null and id(b) not in known for b in manager.block_pool.blocks)


SKIPPING_SEAMS = (f"{releases.REQUEST}.max_tokens", f"{releases.REQUEST}.num_output_placeholders")


@contextmanager
def skipping(requests: Iterable[Request]) -> Iterator[None]:
    """Makes a pass skip these running requests, which must have output in flight.

    The scheduler skips a request whose output in flight reaches `max_tokens`, so that is set to 0.
    """
    limits = {request: request.max_tokens for request in requests}
    for request in limits:
        request.max_tokens = 0
    yield
    for request, limit in limits.items():
        request.max_tokens = limit


class Restarts:
    """Preempts the running requests that cannot go on, and keeps them out of the next pass.

    Connectors expect to hear of a preemption in a step before the one that resumes the request. With
    one that is not proved to bear a restart, the requests fail.
    """

    SEAMS = (
        *_FAILING_SEAMS,
        *_QUEUE_SEAMS,
        "Scheduler._preempt_request(request, timestamp)",
        "Scheduler.waiting",
        f"{releases.CONNECTOR}.build_connector_meta(scheduler_output)",
        f"{releases.OUTPUT}:SchedulerOutput.preempted_req_ids",
    )

    def __init__(self, scheduler: Scheduler, drop_output: Callable[[Request], object]) -> None:
        self.pending: set[Request] = set()
        self._scheduler, self._drop_output = scheduler, drop_output
        self._restarted: list[Request] = []

    @contextmanager
    def around_pass(self) -> Iterator[None]:
        scheduler = self._scheduler
        errors = state_of(scheduler, RequestErrors)
        if not proved.may_start_again(scheduler):
            for request in self.pending.intersection(scheduler.running):
                errors.fail(request, _CANNOT_START_AGAIN)
        errors.end_pending()
        self._restarted = [request for request in scheduler.running if request in self.pending]
        self.pending.clear()
        for request in self._restarted:
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic())
            self._drop_output(request)
            scheduler.waiting.remove_request(request)
        connector = scheduler.connector
        with wrap(connector, "build_connector_meta", self._build_metadata) if connector else nullcontext():
            yield
        while self._restarted:
            scheduler.waiting.prepend_request(self._restarted.pop())

    def announce(self, batch: SchedulerOutput) -> None:
        """Names the restarted requests among the batch's preempted ones, which up to 0.24 it would lack."""
        if restarted := {request.request_id for request in self._restarted}:
            batch.preempted_req_ids = restarted.union(batch.preempted_req_ids or ())

    def _build_metadata(
        self, build: Callable[[SchedulerOutput], object], scheduler_output: SchedulerOutput
    ) -> object:
        self.announce(scheduler_output)
        return build(scheduler_output)


class Progress:
    """Symptom: a `kv_both` server under memory pressure is busy for ever and answers nothing.

    Cause: with steps overlapping, a failed allocation can preempt every running request before any of
    their output is in. If that output is dropped, they all start again, and meet the same end.

    Rule: once such a preemption has left nothing running, steps do not overlap until some request has
    made progress. A step that runs alone has no stale output, so progress comes. Every such livelock
    passes through that state, because the request that the policy favours is preempted last.
    """

    SEAMS = ("Scheduler._preempt_request(request, ...)", "Scheduler.max_num_scheduled_tokens")

    def __init__(self, scheduler: Scheduler, flight: Flight) -> None:
        self.emptied = False
        self.one_at_a_time = False
        self._scheduler, self._flight = scheduler, flight

    def note_preemption(self, request: Request, dropped: bool) -> None:
        self.emptied = dropped and not self._scheduler.running and self._flight.carries(request.request_id)

    def stop_overlapping(self) -> None:
        self.one_at_a_time = True
        STALLS.record("every running request was preempted, so steps run one at a time until one progresses")

    @contextmanager
    def empty_step(self) -> Iterator[None]:
        """A step that runs no request, and still tells the ranks of finishes and transfers."""
        scheduler = self._scheduler
        budget, scheduler.max_num_scheduled_tokens = scheduler.max_num_scheduled_tokens, 0
        try:
            yield
        finally:
            scheduler.max_num_scheduled_tokens = budget

    def note_outputs(self, results: OutputsByClient) -> None:
        outputs = (output for result in results.values() for output in result.outputs)
        # A pooling request ends without a token.
        self.one_at_a_time = not any(output.new_token_ids or output.finished for output in outputs)


class Parking:
    """Symptom: a decode server hangs with one request preempted and one whose KV has arrived.

    Cause: a preempted request that waits for its stale output is parked in `skipped_waiting`, where
    async loads wait too. It can end up ahead of a load that holds the very blocks it needs, and the
    scheduler stops at the first request that does not fit.

    Rule: a request without blocks never blocks one that holds some. After each pass, parked requests
    go back to the head of `waiting`, which is served after `skipped_waiting`.
    """

    SEAMS = (
        *_QUEUE_SEAMS,
        "Scheduler._preempt_request(request, ...)",
        "Scheduler.waiting",
        "Scheduler.skipped_waiting",
        f"{releases.QUEUE}.remove_requests(requests)",
        f"{releases.STATUS}.PREEMPTED",
    )

    def __init__(self, scheduler: Scheduler, flight: Flight) -> None:
        self.preempted: set[Request] = set()
        self._scheduler, self._flight = scheduler, flight

    def unpark(self) -> None:
        scheduler = self._scheduler
        blockless = {r for r in self.preempted if r.status.name == "PREEMPTED" and not r.num_computed_tokens}
        if parked := [request for request in scheduler.skipped_waiting if request in blockless]:
            scheduler.skipped_waiting.remove_requests(parked)
            for request in reversed(parked):
                scheduler.waiting.prepend_request(request)
        self.preempted = {request for request in blockless if self._flight.carries(request.request_id)}


class _JobQueue(Protocol):
    """Symptom: under memory pressure, an abort kills vllm-ascend's batch-job-aware scheduler.

    Cause: its queue remembers the request that it offered last. If that request finds no room and is
    then aborted, the queue offers it again.

    Rule: a request that leaves the queue is no longer its head.
    """

    _peeked: Request | None


_JOB_MODULE = "vllm_ascend.core.batch_job_aware_scheduler"
_JOB_QUEUE = "BatchJobAwareRequestQueue"
_JOB_SEAMS = members(_JOB_QUEUE, "remove_request(request)", "_peeked")


def _forget_removed_head(module: ModuleType) -> None:
    def remove_request(remove: Callable[[Request], None], queue: _JobQueue, request: Request) -> None:
        if queue._peeked is request:
            queue._peeked = None
        return remove(request)

    wrap(own_class(module, _JOB_QUEUE), "remove_request", remove_request)


LIVELOCK_PATCH = rule(
    name="scheduler.kv-both-livelock",
    symptom="Under memory pressure, a kv_both server's requests preempt each other for ever",
    upstream=(releases.KV_DELIVERY_FIX, Cure(releases.PREEMPTION_STORM_FIX)),
    tested=VLLM.tested(">=0.27,<0.30"),
    not_needed={
        "scheduler.kv-delivery brings the same rule to this build": ~releases.HONOURS_KV_DELIVERY,
        "this build's consumers preempt no request that is in flight": releases.SPARES_BLOCKS_IN_FLIGHT,
    },
    needs=("scheduler.runner-state",),
    seams=(*Progress.SEAMS, "Scheduler._preempt_request(request, timestamp, drop_stale_output)"),
)

PARKED_REQUEST_PATCH = rule(
    name="scheduler.parked-request",
    symptom="A decode server hangs: a preempted request waits for blocks that a finished load holds",
    upstream=(releases.STALE_OUTPUT_FIX, Cure(releases.PREEMPTION_STORM_FIX)),
    tested=VLLM.tested(">=0.27,<0.30"),
    not_needed={
        "only this package parks requests here, and it keeps them in order": ~releases.TRACKS_STALE_OUTPUT,
        "this build's consumers preempt no request that is in flight": releases.SPARES_BLOCKS_IN_FLIGHT,
    },
    seams=Parking.SEAMS,
    side=Side.DECODE,
)

ASCEND_JOB_QUEUE_PATCH = Patch(
    name="scheduler.ascend-job-queue",
    symptom="An abort under memory pressure kills an engine that runs the batch-job-aware scheduler",
    upstream=(
        "https://github.com/vllm-project/vllm-ascend/blob/main/vllm_ascend/core/batch_job_aware_scheduler.py",
    ),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.26,<0.35"),
    not_needed={
        "this build has no batch-job-aware scheduler": ~defines(_JOB_MODULE)
        & ~mentions("vllm_ascend.ascend_config", "batch_job_sched_config"),
        "this build's queue forgets a removed request": mentions(
            f"{_JOB_MODULE}:{_JOB_QUEUE}.remove_request", "_peeked"
        ),
    },
    hooks=(Hook(_JOB_MODULE, _forget_removed_head, _JOB_SEAMS),),
    messages=(Message("RuntimeError: Invalid request status: FINISHED_ABORTED", is_common=True),),
    cause="The batch-job-aware queue kept an aborted request at its head, and the scheduler tried to run it",
)
