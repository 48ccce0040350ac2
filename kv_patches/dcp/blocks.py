"""Which rows of a prefill shard go to which rows of a decode shard.

Number a sequence's kernel blocks 0, 1, 2... Both sides' placement repeats after a period, so the kernel
blocks at one position of the period form a series: they have one source shard and one destination shard,
and lie at even steps in both block tables. A series is thus two list slices, however long the prompt is.

Rows are returned by ascending destination. That puts every two rows that are neighbours on both sides
next to each other, so merging adjacent rows gives the fewest descriptors possible.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from kv_patches.dcp.layout import Group, Layout, Pair


class RowSeries(NamedTuple):
    """Where one side keeps a series. In period n, it is at row `table[entry + n * step] * scale + offset`."""

    entry: int
    step: int
    scale: int
    offset: int


class BlockSeries(NamedTuple):
    token: int
    """The first token of its kernel block in the first period."""
    kernel_size: int
    period: int
    """In tokens."""
    source: RowSeries
    destination: RowSeries


@functools.lru_cache(maxsize=256)
def series_by_source(pair: Pair, group: Group, decode_shard: int) -> dict[int, list[BlockSeries]]:
    """The series that end on `decode_shard`, by the prefill shard on which they start."""
    period = pair.period(group) * group.kernel_size
    found: dict[int, list[BlockSeries]] = {}
    for token in range(0, period, group.kernel_size):
        shard, destination = _locate(pair.decode, group, token, period)
        if shard == decode_shard:
            shard, source = _locate(pair.prefill, group, token, period)
            found.setdefault(shard, []).append(
                BlockSeries(token, group.kernel_size, period, source, destination)
            )
    return found


def _locate(side: Layout, group: Group, token: int, period: int) -> tuple[int, RowSeries]:
    span, scale = group.tokens_per_entry(side), group.rows_per_entry(side)
    shard, offset = divmod(token % span // group.kernel_size, scale)
    return shard, RowSeries(token // span, period // span, scale, offset)


def rows(
    series: Sequence[BlockSeries],
    source_table: Sequence[int],
    destination_table: Sequence[int],
    start: int,
    end: int,
) -> tuple[list[int], list[int]]:
    """The source and destination rows of the series' kernel blocks with a token in [start, end)."""
    sources: list[int] = []
    destinations: list[int] = []
    for token, kernel_size, period, source, destination in series:
        first = (start - token - kernel_size) // period + 1
        last = (end - token - 1) // period + 1
        if first < last:
            sources += _slice(source_table, source, first, last)
            destinations += _slice(destination_table, destination, first, last)

    ordered = sorted(destinations)
    if ordered == destinations:
        return sources, ordered
    if ordered == destinations[::-1]:
        return sources[::-1], ordered
    source_of = dict(zip(destinations, sources, strict=True))
    return list(map(source_of.__getitem__, ordered)), ordered


def _slice(table: Sequence[int], series_rows: RowSeries, first: int, last: int) -> Sequence[int]:
    entry, step, scale, offset = series_rows
    blocks = table[entry + first * step : entry + last * step : step]
    return blocks if scale == 1 else [block * scale + offset for block in blocks]
