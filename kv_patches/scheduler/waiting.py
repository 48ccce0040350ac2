"""What several rules do to requests that cannot go on: take their blocks, restart them, or skip them."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from weakref import WeakKeyDictionary

from kv_patches.engine import protocols, proved
from kv_patches.engine.addresses import BLOCK, CONNECTOR, MANAGER, OUTPUT, POOL, QUEUE, REQUEST, STATUS
from kv_patches.engine.children import CHILDREN_SEAMS, leaf_connectors
from kv_patches.engine.protocols import Request, Scheduler, SchedulerOutput
from kv_patches.runtime import Inner, members, state_of, wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.held_transfers import blocks_left_behind
from kv_patches.scheduler.request_errors import RequestErrors

QUEUE_SEAMS = (f"{QUEUE}.prepend_request(request)", f"{QUEUE}.remove_request(request)")

_FAILING_SEAMS = (*RequestErrors.SEAMS, *CHILDREN_SEAMS, "vllm.config.model:ModelConfig.runner_type")
_CANNOT_START_AGAIN = (
    "the KV of this request has to be computed again, and a restart is not proved safe with this server's "
    "KV connector. Send the request again"
)

Offer = protocols.Offer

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
        *QUEUE_SEAMS,
        f"{CONNECTOR}.get_num_new_matched_tokens(request, ...)",
        f"{CONNECTOR}.update_state_after_alloc(request, blocks, num_external_tokens)",
        f"{STATUS}.RUNNING",
        *_FAILING_SEAMS,
    )

    def __init__(self, scheduler: Scheduler) -> None:
        self.without_load: set[Request] = set()
        """Until each is running again."""
        self._scheduler = scheduler
        self._later_loads: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    def has_failed_too_often(self, request: Request) -> bool:
        """Whether the request has used up its tries at loading. An embedding request never does."""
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
            for leaf in leaf_connectors(connector):
                if proved.is_among(leaf, proved.DECLINED):
                    wrappers.enter_context(wrap(leaf, "get_num_new_matched_tokens", self._decline))
            wrappers.enter_context(wrap(connector, "update_state_after_alloc", self._count_load))
            yield
        self.without_load -= {r for r in self.without_load if r.status.name == "RUNNING" or r.is_finished()}

    def _decline(self, match: Inner[Offer], request: Request) -> Offer:
        offer = match(request)
        return (0, False) if offer[0] and request in self.without_load else offer

    def _count_load(
        self, admit: Inner[None], request: Request, blocks: object, num_external_tokens: int
    ) -> None:
        if num_external_tokens and request in self.without_load:
            self._later_loads[request] = self._later_loads.get(request, 0) + 1
        return admit(request, blocks, num_external_tokens)


HOLDING_SEAMS = (
    "finished_recving_kv_req_ids",
    f"{STATUS}.WAITING_FOR_REMOTE_KVS",
    f"{MANAGER}.get_blocks(request_id)",
    f"{POOL}.blocks",
    *members(BLOCK, "ref_cnt", "is_null"),
)


def transfer_holds_blocks(scheduler: Scheduler) -> bool:
    """Whether the end of a transfer may yet free some blocks, so that a server at rest is in no deadlock."""
    requests = scheduler.requests
    loading = requests.keys() - scheduler.finished_recving_kv_req_ids
    # A finished request is still known while a transfer holds its blocks.
    if any(each.is_finished() for each in requests.values()) or any(
        requests[name].status.name == "WAITING_FOR_REMOTE_KVS" for name in loading
    ):
        return True
    return connector_holds_blocks(scheduler)


def connector_holds_blocks(scheduler: Scheduler) -> bool:
    """Whether some blocks are taken by no request. Stores and caches hold those that they save."""
    requests, manager = scheduler.requests, scheduler.kv_cache_manager
    lists = (
        *(group for name in requests for group in manager.get_blocks(name).blocks),
        *releases.deferred_by_engine(scheduler),
        *state_of(scheduler, blocks_left_behind).values(),  # Their writer may never end.
    )
    known = {id(block) for blocks in lists for block in blocks}
    return any(b.ref_cnt and not b.is_null and id(b) not in known for b in manager.block_pool.blocks)


SKIPPING_SEAMS = (f"{REQUEST}.max_tokens", f"{REQUEST}.num_output_placeholders")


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
        *QUEUE_SEAMS,
        "_preempt_request(request, timestamp)",
        "waiting",
        f"{CONNECTOR}.build_connector_meta(scheduler_output)",
        f"{OUTPUT}:SchedulerOutput.preempted_req_ids",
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

    def _build_metadata(self, build: Inner[object], scheduler_output: SchedulerOutput) -> object:
        self.announce(scheduler_output)
        return build(scheduler_output)
