"""Reads block tables from a scheduler and its steps, for `damage.trace`."""

from collections.abc import Iterable, Iterator
from typing import Any

from kv_patches.worker.transfers import releases
from kv_patches.worker.transfers.damage import Table

_OUTPUT = "vllm.v1.core.sched.output"
SEAMS = (
    f"{_OUTPUT}:NewRequestData.block_ids",
    f"{_OUTPUT}:NewRequestData.num_computed_tokens",
    f"{_OUTPUT}:CachedRequestData.new_block_ids",
    f"{_OUTPUT}:CachedRequestData.num_computed_tokens",
    f"{releases.MANAGER}.get_block_ids(request_id)",
)


def in_use(scheduler: Any, batches: list[Any]) -> list[Table]:
    """`batches` starts with the one whose output has come, and goes on with those in flight.

    They know the blocks of a request that has since been preempted or aborted, and the scheduler does not.
    """
    from vllm.v1.request import RequestStatus

    tables = list(_admitted(batches))
    admitted = {table.request_id for table in tables}
    for request_id, request in scheduler.requests.items():
        running = request.status == RequestStatus.RUNNING
        if request.is_finished() or not request.num_computed_tokens or (running and request_id in admitted):
            continue
        groups = scheduler.kv_cache_manager.get_block_ids(request_id)
        if running:
            reads = request.num_computed_tokens - batches[0].num_scheduled_tokens.get(request_id, 0)
            tables.append(Table(request_id, groups, reads, writes_from=0))
        else:
            tables.append(Table(request_id, groups, request.num_computed_tokens, writes_from=None))
    return tables


def _admitted(batches: Iterable[Any]) -> Iterator[Table]:
    """A table grows after it is yielded, as later batches give its request more blocks."""
    latest: dict[str, Table] = {}

    def admit(request_id: str, groups: Any, computed: int) -> Table:
        latest[request_id] = Table(request_id, [list(blocks) for blocks in groups], computed, computed)
        return latest[request_id]

    for batch in batches:
        for new in batch.scheduled_new_reqs:
            yield admit(new.req_id, new.block_ids, new.num_computed_tokens)
        cached = batch.scheduled_cached_reqs
        # Releases without the V1 runner resume a request as a new one.
        resumed = vars(cached).get("resumed_req_ids", ())
        for request_id, groups, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=False
        ):
            if request_id in resumed:
                yield admit(request_id, groups, computed)
            elif groups and request_id in latest:
                for blocks, more in zip(latest[request_id].groups, groups, strict=True):
                    blocks += more
