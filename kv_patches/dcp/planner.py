"""The transfer plan of one request. It needs no engine.

- Every row that holds a token of [start, end) is written once on each decode rank that owns it.
- Nothing else is written.
- An empty range (a whole-prompt hit, or a request rejected before allocation) reads nothing and
  releases the same prefill ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kv_patches.dcp import blocks, routes
from kv_patches.dcp.layout import Kind, Layout, Pair, Unservable
from kv_patches.dcp.routes import Holders, Part

Tables = Sequence[Sequence[int]]


class Transfer(NamedTuple):
    start: int
    """The first token that the decode side lacks."""
    end: int
    prefill_tables: Tables
    """Attention tables start at the prompt's first token. A state table holds the state's blocks alone."""
    decode_tables: Tables


class Read(NamedTuple):
    port: int
    stage: int
    group: int
    source: list[int]
    """Rows of the prefill rank's tensors, which are block ids if a block is one kernel block."""
    destination: list[int]
    head_offset: int
    head_parts: int


class Plan(NamedTuple):
    reads: list[list[Read]]
    """The reads of each decode rank."""
    signals: list[list[int]]
    """The ports to which each decode rank sends a done signal, after any reads of that port."""
    awaited: dict[int, int]
    """How many done signals each prefill port waits for."""


def plan(
    pair: Pair, transfer: Transfer, first_port: int = 0, holders: Holders | None = None, spread: int = 0
) -> Plan:
    """The plan of all decode ranks. In a server, each rank works out its own reads with the same pieces."""
    pair.check()
    check_tables(needs(pair), transfer)
    result = Plan([], [], {})
    for rank in range(pair.decode.tp):
        reads = []
        visits = routes.visits(pair, rank, holders, spread)
        for visit in visits:
            port = first_port + visit.rank
            result.awaited[port] = visit.signals
            for part in visit.parts:
                source, destination = rows(transfer, pair.groups[part.group].table, lanes(pair, rank, part))
                if source:
                    heads = part.head_offset, part.head_parts
                    reads.append(Read(port, visit.stage, part.group, source, destination, *heads))
        result.reads.append(reads)
        result.signals.append([first_port + visit.rank for visit in visits])
    return result


def lanes(pair: Pair, rank: int, part: Part) -> list[blocks.BlockSeries]:
    """The series of kernel blocks that make up `part` on decode rank `rank`."""
    group = pair.groups[part.group]
    if group.kind is Kind.STATE:
        return []
    return blocks.series_by_source(pair, group, rank % group.shards(pair.decode))[part.shard]


def rows(transfer: Transfer, table: int, lanes: list[blocks.BlockSeries]) -> tuple[list[int], list[int]]:
    """The source and destination rows of a part. Mamba state has no `lanes`, and is copied whole."""
    start, end, prefill_tables, decode_tables = transfer
    if start >= end:
        return [], []
    if not lanes:
        return list(prefill_tables[table]), list(decode_tables[table])
    return blocks.rows(lanes, prefill_tables[table], decode_tables[table], start, end)


class Need(NamedTuple):
    """What a side's block table must cover."""

    is_prefill: bool
    side: Layout
    table: int
    tokens_per_entry: int
    """How many tokens one entry of the table covers. 0 for Mamba state, which needs one entry."""


def needs(pair: Pair) -> list[Need]:
    found = (
        Need(is_prefill, side, group.table, 0 if group.kind is Kind.STATE else group.tokens_per_entry(side))
        for is_prefill, side in ((True, pair.prefill), (False, pair.decode))
        for group in pair.groups
    )
    return list(dict.fromkeys(found))


def check_tables(needs: list[Need], transfer: Transfer) -> None:
    """Raises `Unservable` unless both sides have blocks for all of the range."""
    start, end, prefill_tables, decode_tables = transfer
    for is_prefill, side, table, span in needs if start < end else ():
        tables = prefill_tables if is_prefill else decode_tables
        needed, found = -(-end // span) if span else 1, len(tables[table]) if table < len(tables) else 0
        if found < needed:
            raise Unservable(
                f"{end} tokens need {needed} {'prefill' if is_prefill else 'decode'} blocks in cache group "
                f"{table} ({side}, block size {side.block_size}), and there are {found}"
            )
