"""Rules that keep a server with overlapping steps from stopping. Each class opens with its fault."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kv_patches.engine.addresses import MANAGER, QUEUE, STATUS
from kv_patches.engine.protocols import KVCacheBlocks, OutputsByClient, Request, Scheduler
from kv_patches.runtime import VLLM, Inner, Intervention, OtherCure, Side, wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.flight import Flight
from kv_patches.scheduler.rules import rule
from kv_patches.scheduler.waiting import HOLDING_SEAMS, QUEUE_SEAMS, connector_holds_blocks

STALLS = Intervention(
    "overlap_pauses", "Times that steps stopped overlapping so that a request could progress"
)


class Progress:
    """Symptom: a `kv_both` server under memory pressure is busy for ever and answers nothing.

    Cause: a failed allocation can preempt every running request, because a victim's blocks stay taken for a
    step in flight or for a connector's save. If their output in flight is dropped, or they are still in
    their prompts, they all start again and meet the same end.

    Rule: once such a preemption has left nothing running, one request runs, one step at a time, until some
    request has made progress. It has no stale output and no rival for blocks, so progress comes. Every such
    livelock passes through that state, because the request that the policy favours is preempted last.
    """

    SEAMS = (
        "max_num_scheduled_tokens",
        *HOLDING_SEAMS,
        *releases.WAITING_SEAMS,
        f"{MANAGER}.allocate_slots(request, ...)",
        f"{STATUS}.RUNNING",
    )

    def __init__(self, scheduler: Scheduler, flight: Flight) -> None:
        self.emptied = False
        self.one_at_a_time = False
        self._scheduler, self._flight = scheduler, flight

    def note_preemption(self, request: Request, dropped: bool) -> None:
        loses_output = dropped and self._flight.carries(request.request_id)
        self.emptied = not self._scheduler.running and (loses_output or self._scheduler.connector is not None)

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

    @contextmanager
    def one_request(self) -> Iterator[None]:
        scheduler = self._scheduler
        with ExitStack() as wrappers:
            wrappers.enter_context(wrap(scheduler.kv_cache_manager, "allocate_slots", self._admit_one))
            if releases.can_wait_for_blocks(scheduler):
                wrappers.enter_context(wrap(scheduler, releases.CAN_BE_FREED, self._may_preempt))
            yield

    def _may_preempt(self, can_be_freed: Inner[bool], request: Request) -> bool:
        """A lone request waits for the saves of blocks that have left its window. It would only make more."""
        scheduler = self._scheduler
        has_rival = any(each.num_computed_tokens for each in releases.load_queue(scheduler))
        waits = scheduler.running == [request] and not has_rival and connector_holds_blocks(scheduler)
        return can_be_freed(request) and not waits

    def _admit_one(self, allocate: Inner[KVCacheBlocks | None], request: Request) -> KVCacheBlocks | None:
        """Refuses blocks to a second request. The scheduler takes that for a full pool."""
        is_second = self._scheduler.running and request.status.name != "RUNNING"
        return None if is_second else allocate(request)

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
        *QUEUE_SEAMS,
        "waiting",
        "skipped_waiting",
        f"{QUEUE}.remove_requests(requests)",
        f"{STATUS}.PREEMPTED",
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


LIVELOCK_PATCH = rule(
    name="scheduler.kv-both-livelock",
    symptom="Under memory pressure, a kv_both server's requests preempt each other for ever",
    upstream=(releases.KV_DELIVERY_FIX, releases.PREEMPTION_STORM_FIX),
    tested=VLLM.tested(">=0.27"),
    not_needed={"scheduler.kv-delivery brings the same rule to this build": ~releases.HONOURS_KV_DELIVERY},
    needs=("scheduler.runner-state",),
)

PARKED_REQUEST_PATCH = rule(
    name="scheduler.parked-request",
    symptom="A decode server hangs: a preempted request waits for blocks that a finished load holds",
    upstream=(releases.STALE_OUTPUT_FIX, OtherCure(releases.PREEMPTION_STORM_FIX)),
    tested=VLLM.tested(">=0.27,<0.30"),
    not_needed={
        "only this package parks requests here, and it keeps them in order": ~releases.TRACKS_STALE_OUTPUT,
        "this build's consumers preempt no request that is in flight": releases.SPARES_BLOCKS_IN_FLIGHT,
    },
    side=Side.DECODE,
)
