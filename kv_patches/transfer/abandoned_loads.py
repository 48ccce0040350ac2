"""Lets a request go on without its failed load, which a prefill worker may still write.

Under the policy `fail` the engine needs no help: it ends the request, and keeps the blocks until the
load is finished. Under `recompute` it would wait for that too, and then compute in the same blocks.

1. A load that has failed but not finished is abandoned. Its blocks get one more reference, and the
   scheduler is told that it has finished with nothing valid, so the request starts again in others.
2. The ranks know nothing of this. When they report the load as finished, the scheduler does not see
   that report, and the references are dropped.
3. Until then no load starts under the same request id, and an idle engine steps for the report. Another
   connector's offer is declined where that is proved safe, and otherwise the request waits.
"""

from typing import NamedTuple

from kv_patches.engine import addresses, children, proved
from kv_patches.engine.protocols import Block, Request, Scheduler
from kv_patches.engine.targets import AGGREGATOR, SCHEDULER
from kv_patches.ranks.rank_count import Aggregator, loads_without_request
from kv_patches.ranks.runners import RankOutput, RankReport
from kv_patches.runtime import (
    Inner,
    Intervention,
    Patch,
    Row,
    Sign,
    Target,
    members,
    state_of,
)
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler.held_transfers import blocks_left_behind
from kv_patches.transfer import targets
from kv_patches.transfer.releases import BY_REQUEST

ABANDONED = Intervention(
    "abandoned_loads", "Failed loads whose blocks stayed taken while the request went on"
)


class _Abandoned(NamedTuple):
    request: Request
    blocks: list[Block]


class AbandonedLoads:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._loading: set[str] = set()
        self._abandoned: dict[str, _Abandoned] = {}

    def on_alloc(
        self,
        inner: Inner[None],
        request: Request,
        blocks: object,
        num_external_tokens: int,
    ) -> None:
        inner(request, blocks, num_external_tokens)
        if num_external_tokens:
            self._loading.add(request.request_id)

    def on_report(self, inner: Inner[None], connector_output: RankReport) -> None:
        if connector_output.finished_recving or self._scheduler.failed_recving_kv_req_ids:
            finished = set(connector_output.finished_recving or ())
            self._loading -= finished
            ended = finished & self._abandoned.keys()
            failed = self._loading & self._scheduler.failed_recving_kv_req_ids
            for request_id in ended:
                self._release(request_id)
            for request_id in failed:
                self._abandon(request_id)
            connector_output.finished_recving = finished - ended | failed
        inner(connector_output)

    def _abandon(self, request_id: str) -> None:
        manager, request = self._scheduler.kv_cache_manager, self._scheduler.requests[request_id]
        groups = manager.get_blocks(request_id).blocks
        # The others are hits in the prefix cache, which the load does not write.
        blocks = [
            block for group in groups for block in group if not block.is_null and block.block_hash is None
        ]
        manager.block_pool.touch(blocks)
        request.num_computed_tokens = 0
        self._loading.remove(request_id)
        self._abandoned[request_id] = _Abandoned(request, blocks)
        state_of(self._scheduler, loads_without_request).add(request_id)
        state_of(self._scheduler, blocks_left_behind)[request] = blocks
        ABANDONED.record("request %r is computed again beside %d blocks", request_id, len(blocks))

    def _release(self, request_id: str) -> None:
        request, blocks = self._abandoned.pop(request_id)
        self._scheduler.kv_cache_manager.block_pool.free_blocks(blocks)
        del state_of(self._scheduler, blocks_left_behind)[request]
        state_of(self._scheduler, loads_without_request).discard(request_id)

    def match(self, inner: Inner[tuple[int | None, bool]], request: Request) -> tuple[int | None, bool]:
        abandoned = self._abandoned.get(request.request_id)
        if abandoned is None:
            return inner(request)
        # A new request under the same id waits, since a report would not say whose load has ended.
        if abandoned.request is not request:
            return None, False
        tokens, is_async = inner(request)
        if not is_async:
            return tokens, False
        return (0 if proved.may_decline_all(self._scheduler) else None), False

    def has_finished_requests(self, inner: Inner[bool]) -> bool:
        """Keeps the engine stepping until each abandoned load is reported, unless it is paused.

        A pause waits until the engine has no work, and must not wait for a prefill worker.
        """
        return inner() or (bool(self._abandoned) and self._scheduler.pause_state.name == "UNPAUSED")


def _pass_failures_at_once(inner: Inner[RankOutput | None], aggregator: Aggregator) -> RankOutput | None:
    """Hands failed requests to the scheduler in the step in which a rank reports them.

    The aggregator passes failed blocks at once, but keeps a failed request until its load has finished.
    """
    merged = inner()
    if aggregator._failed_recving_pending and merged and merged.kv_connector_output:
        merged.kv_connector_output.failed_recving |= aggregator._failed_recving_pending
        aggregator._failed_recving_pending.clear()
    return merged


def early_failures_row(connector: Target, *patches: Patch | str, when: Sign = ALWAYS) -> Row:
    """Passes a failure on before its load has finished. Other connectors' servers are left alone."""
    module = connector.address.partition(":")[0]
    aggregator = Target(AGGREGATOR.address, connector.when & when & BY_REQUEST, after=module)
    return aggregator.wrap(
        "aggregate(...)", _pass_failures_at_once, *patches, uses=["_failed_recving_pending"]
    )


def rows(connector: Target, *patches: Patch | str, when: Sign = ALWAYS) -> tuple[Row, ...]:
    """The rows that abandon the failed loads of that class. They go above its other rows."""

    def of_scheduler(scheduler: Scheduler) -> AbandonedLoads | None:
        is_used = scheduler.recompute_kv_load_failures and targets.instances_in(
            scheduler.connector, connector
        )
        return AbandonedLoads(scheduler) if is_used else None

    def of_connector(_: object, scheduler: Scheduler) -> AbandonedLoads | None:
        return state_of(scheduler, of_scheduler)

    uses = (
        *("connector", "requests", "pause_state", "failed_recving_kv_req_ids", "recompute_kv_load_failures"),
        *children.CHILDREN_SEAMS,
        *members(addresses.MANAGER, "get_blocks(request_id)", "block_pool"),
        *members(addresses.POOL, "touch(blocks)", "free_blocks(ordered_blocks)"),
        *members(addresses.BLOCK, "is_null", "block_hash"),
    )
    loader, outer, loads = targets.in_scheduler(connector), targets.around(connector), AbandonedLoads
    on_connectors = (
        (loader, "update_state_after_alloc(request, blocks, num_external_tokens)", loads.on_alloc),
        (outer, "update_connector_output(connector_output)", loads.on_report),
        (outer, "get_num_new_matched_tokens(request, ...)", loads.match),
    )
    return (
        *(
            target.each(seam, method, *patches, rule=of_connector, when=when)
            for target, seam, method in on_connectors
        ),
        SCHEDULER.each(
            "has_finished_requests()",
            loads.has_finished_requests,
            *patches,
            rule=of_scheduler,
            uses=uses,
            when=connector.when & when,
        ),
        early_failures_row(connector, *patches, when=when),
    )
