"""How far a failed load has spread.

1. A request is damaged from the first bad block among those that it reads.
2. A block is bad if its load failed, or if a damaged request computed it after that point.
3. Through the prefix cache, other requests read bad blocks, so the rules apply until nothing changes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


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
