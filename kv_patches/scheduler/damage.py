"""How far a failed load has spread.

1. A request is damaged from the first bad block among those that it reads.
2. A block is bad if its load failed, or if a damaged request computed it after that point.
3. Through the prefix cache, other requests read bad blocks, so the rules apply until nothing changes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kv_patches.scheduler import releases
from kv_patches.scheduler.protocols import Scheduler, SchedulerOutput

SEAMS = (
    f"{releases.OUTPUT}:NewRequestData.block_ids",
    f"{releases.OUTPUT}:NewRequestData.num_computed_tokens",
    f"{releases.OUTPUT}:CachedRequestData.new_block_ids",
    f"{releases.OUTPUT}:CachedRequestData.num_computed_tokens",
    f"{releases.MANAGER}.get_block_ids(request_id)",
    f"{releases.STATUS}.RUNNING",
)


@dataclass
class Table:
    """A request's blocks, from one admission to the next."""

    request_id: str
    groups: Sequence[list[int]]
    """The block ids of each cache group."""
    reads: int
    """The tokens that it takes as computed."""
    writes_from: int | None
    """The first token that it may have computed itself. None while it only loads."""


@dataclass
class Damage:
    valid_tokens: dict[str, int]
    """For each damaged request, the tokens before its first bad block."""
    bad_blocks: set[int]


def trace(failed: Iterable[int], tables: Iterable[Table], block_sizes: Sequence[int], null: int) -> Damage:
    """`null` is the block that stands in for those outside a window. Nothing reads it."""
    damage = Damage({}, set(failed) - {null})
    candidates = list(tables)
    known = 0
    while known < len(damage.bad_blocks):
        known = len(damage.bad_blocks)
        for table in candidates:
            valid = _valid_tokens(table, damage.bad_blocks, block_sizes)
            if valid >= table.reads:
                continue
            damage.valid_tokens[table.request_id] = min(
                valid, damage.valid_tokens.get(table.request_id, valid)
            )
            if table.writes_from is not None:
                for blocks, size in zip(table.groups, block_sizes, strict=True):
                    damage.bad_blocks |= set(blocks[max(valid, table.writes_from) // size :]) - {null}
    return damage


def _valid_tokens(table: Table, bad: set[int], block_sizes: Sequence[int]) -> int:
    firsts = (
        size * next(index for index, block in enumerate(blocks) if block in bad)
        for blocks, size in zip(table.groups, block_sizes, strict=True)
        if not bad.isdisjoint(blocks)
    )
    return min(firsts, default=table.reads)


def tables_in_use(scheduler: Scheduler, batches: list[SchedulerOutput]) -> list[Table]:
    """`batches` starts with the one whose output has come, and goes on with those in flight.

    They know the blocks of a request that has since been preempted or aborted, and the scheduler does not.
    """
    tables = list(_admitted(batches))
    admitted = {table.request_id for table in tables}
    for request_id, request in scheduler.requests.items():
        running = request.status.name == "RUNNING"
        if request.is_finished() or not request.num_computed_tokens or (running and request_id in admitted):
            continue
        groups = scheduler.kv_cache_manager.get_block_ids(request_id)
        if running:
            reads = request.num_computed_tokens - batches[0].num_scheduled_tokens.get(request_id, 0)
            tables.append(Table(request_id, groups, reads, writes_from=0))
        else:
            tables.append(Table(request_id, groups, request.num_computed_tokens, writes_from=None))
    return tables


def _admitted(batches: Iterable[SchedulerOutput]) -> Iterator[Table]:
    """A table grows after it is yielded, as later batches give its request more blocks."""
    latest: dict[str, Table] = {}

    def admit(request_id: str, groups: Sequence[list[int]], computed: int) -> Table:
        latest[request_id] = Table(request_id, [list(blocks) for blocks in groups], computed, computed)
        return latest[request_id]

    for batch in batches:
        for new in batch.scheduled_new_reqs:
            yield admit(new.req_id, new.block_ids, new.num_computed_tokens)
        cached = batch.scheduled_cached_reqs
        resumed = releases.resumed_requests(cached)
        for request_id, groups, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=False
        ):
            if groups and request_id in resumed:
                yield admit(request_id, groups, computed)
            elif groups and request_id in latest:
                for blocks, more in zip(latest[request_id].groups, groups, strict=True):
                    blocks += more
