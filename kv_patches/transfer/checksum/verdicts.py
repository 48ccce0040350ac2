"""Adds the ranks' sums up, and compares those of a load with the prefill server's offer.

1. Cache groups are paired by their kind, and only blocks that both sides hold whole are compared. The last
   block counts as whole if both sides have the same number of tokens.
2. Where block sizes differ, the smaller blocks' sums are added up to the larger.
3. Each decode replica is checked by itself. Prefill replicas need not be equal, so any one's sum will do.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from kv_patches.transfer.checksum.messages import (
    MOST_CHOICES,
    GroupOffer,
    Holding,
    Offer,
    RankSums,
    SummedBlocks,
)
from kv_patches.transfer.checksum.outcomes import LoadState, LoadVerdict, Reason


def _kind(answers: Sequence[RankSums], group: int) -> int | Reason:
    """The same number under any PP, and 0 for a group that has only a drafter's layers."""
    total = 0
    for _, kind in {(each.stage, each.kinds[group]) for each in answers}:
        if isinstance(kind, str):
            return Reason(kind)
        total += kind
    return total % 2**63


def _replicas(answers: Sequence[RankSums], group: int) -> list[list[tuple[int, bytes]]]:
    """For each holding, the ranks that have it, with their sums."""
    holders: dict[Holding, list[tuple[int, bytes]]] = {}
    for each in sorted(answers, key=lambda each: each.rank):
        for (its_group, holding), sums in each.sums.items():
            if its_group == group:
                holders.setdefault(holding, []).append((each.rank, sums))
    return list(holders.values())


def _total(sums: Sequence[bytes]) -> np.ndarray:
    return np.sum([np.frombuffer(each, "<u8") for each in sums], axis=0, dtype="<u8")


def offer(
    answers: Sequence[RankSums], extents: Sequence[SummedBlocks], tokens: int, dcp: int, has_gone_on: bool
) -> Offer:
    """A request that `has_gone_on` has since written to its last block, and to its Mamba states."""
    groups = []
    for group, span, first, _ in extents:
        kind = _kind(answers, group)
        choices = [{sums for _, sums in holders} for holders in _replicas(answers, group)]
        if kind and not isinstance(kind, Reason) and math.prod(map(len, choices)) <= MOST_CHOICES:
            count = max(0, (tokens - (span == tokens)) // span - first) if has_gone_on else None
            totals = [_total(choice)[:count].tobytes() for choice in itertools.product(*choices)]
            groups.append(GroupOffer(kind, span, first, totals))
    return Offer(tokens, dcp, groups)


def judge(
    offered: Offer, answers: Sequence[RankSums], extents: Sequence[SummedBlocks], tokens: int, dcp: int
) -> LoadVerdict:
    by_kind = {each.kind: each for each in offered.groups}
    verdicts = []
    for extent in extents:
        kind = _kind(answers, extent.group)
        if isinstance(kind, Reason):
            verdicts.append(LoadVerdict(LoadState.UNCHECKED, kind))
        elif kind and kind not in by_kind:
            verdicts.append(LoadVerdict(LoadState.UNCHECKED, Reason.UNLIKE_PAGES))
        elif kind and len(by_kind[kind].sums) > 1 and dcp != offered.dcp:
            # The DCP ranks here may each have read another of the replicas that differ.
            verdicts.append(LoadVerdict(LoadState.UNCHECKED, Reason.UNEQUAL_REPLICAS))
        elif kind:
            verdicts += _compare(
                by_kind[kind], offered.tokens, _replicas(answers, extent.group), extent, tokens
            )
    for result in (LoadState.CORRUPT, LoadState.UNCHECKED):
        if worst := [each for each in verdicts if each.result is result]:
            return worst[0]
    return min(verdicts, default=LoadVerdict(LoadState.UNCHECKED, Reason.NO_COMMON_BLOCK))


def _compare(
    offered: GroupOffer,
    their_tokens: int,
    replicas: list[list[tuple[int, bytes]]],
    own: SummedBlocks,
    tokens: int,
) -> Iterator[LoadVerdict]:
    their_end = min(their_tokens, (offered.first + len(offered.sums[0]) // 8) * offered.span)
    step, end = math.lcm(own.span, offered.span), min(tokens, their_end)
    start = max(own.start, own.first * own.span, offered.first * offered.span)
    edges = list(range(-(-start // step) * step, end + 1, step))
    if edges and edges[-1] < end == tokens == their_tokens:
        edges.append(end)
    if len(edges) < 2:
        yield LoadVerdict(LoadState.UNCHECKED, Reason.NO_COMMON_BLOCK)
        return
    at = np.array(edges)
    accepted = np.array([_between(at, _total([each]), offered.span, offered.first) for each in offered.sums])
    for turn in range(max(map(len, replicas))):
        ranks, sums = zip(*(holders[turn % len(holders)] for holders in replicas), strict=True)
        differs = (accepted != _between(at, _total(sums), own.span, own.first)).all(0)
        runs = at[np.flatnonzero(np.diff(differs, prepend=False, append=False))].reshape(-1, 2).tolist()
        if runs:
            yield LoadVerdict(
                LoadState.CORRUPT, None, edges[-1] - edges[0], own.group, sorted(set(ranks)), runs
            )
    yield LoadVerdict(LoadState.SOUND, compared=edges[-1] - edges[0])


def _between(edges: np.ndarray, sums: np.ndarray, span: int, first: int) -> np.ndarray:
    """The sum of the blocks from each of these tokens to the next."""
    running = np.concatenate([np.zeros(1, "<u8"), np.cumsum(sums, dtype="<u8")])
    return np.diff(running[-(-edges // span) - first])
