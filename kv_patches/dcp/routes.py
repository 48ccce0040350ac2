"""Which prefill ranks each decode rank visits. It does not depend on the request's length.

- A decode rank takes each of its (heads, DCP shard) parts from exactly one replica, on each PP stage.
- It reads only ranks that hold the request.
- It visits a prefill rank at most once, and ends each visit with one done signal.
- Every rank that holds the request is visited, if only to be released. So a prefill rank that waits
  for as many signals as it has visitors is released once, after its last reader.
- Every decode rank works out the same routes, so they need not talk to each other.
"""

import functools
from collections import Counter
from itertools import chain
from typing import NamedTuple

from kv_patches.dcp.blocks import series_by_source
from kv_patches.dcp.layout import Group, Kind, Layout, Pair, Unservable

Holders = tuple[tuple[int, ...], ...]
"""For each group, the ranks of a PP stage that hold the request."""


class Part(NamedTuple):
    """What a decode rank takes of one group from one prefill rank."""

    group: int
    shard: int
    """The prefill rank's DCP shard of this group."""
    head_offset: int
    """Which of `head_parts` equal slices of the decode rank's heads it fills."""
    head_parts: int


class Visit(NamedTuple):
    rank: int
    """The prefill rank, as its offset from the replica's first port."""
    stage: int
    parts: tuple[Part, ...]
    signals: int
    """How many done signals that rank must wait for, from all decode ranks."""


def visits(pair: Pair, rank: int, holders: Holders | None = None, spread: int = 0) -> list[Visit]:
    """The visits of decode rank `rank`. All ranks hold the request, unless `holders` says otherwise.

    `spread` turns the choice among replicas, so that requests do not all read the same one.
    """
    prefill, decode, groups = pair
    held = holders or (tuple(range(prefill.stage_size)),) * len(groups)
    stops: list[dict[int, tuple[Part, ...]]] = [{} for _ in range(decode.tp)]
    for index, (contents, wants) in _demand(pair):
        replicas: dict[int, list[int]] = {}
        for source in held[index]:
            replicas.setdefault(contents[source], []).append(source)
        # Decode ranks that want the same part take turns among its replicas.
        for reader, content, turn, part in wants:
            choices = replicas.get(content)
            if choices is None:
                raise Unservable("the prefill ranks that keep the request do not have all of its KV heads")
            stop = stops[reader]
            if stop and len(choices) > 1:
                choices = [source for source in choices if source in stop] or choices
            source = choices[(turn + spread) % len(choices)]
            stop[source] = (*stop.get(source, ()), part)

    signals = Counter(chain.from_iterable(stops))
    unread = sorted(set().union(*held).difference(signals))
    mine = stops[rank] | dict.fromkeys(unread[rank :: decode.tp], ())
    return [
        Visit(stage * prefill.stage_size + source, stage, parts, signals.get(source, 1))
        for stage in range(prefill.pp)
        for source, parts in mine.items()
    ]


def head_copy(heads: int, prefill: Layout, source: int, decode: Layout, reader: int) -> tuple[int, int, int]:
    """Which KV heads prefill rank `source` copies to decode rank `reader`, with vLLM's Mooncake.

    Returns where those heads start on the two ranks, and their number. Of the replicas that a reader asks,
    only the first copies any.
    """
    sent, wanted = prefill.heads(source, heads), decode.heads(reader, heads)
    is_first_asked = source % max(1, prefill.tp // decode.tp) == 0
    if not is_first_asked and prefill.heads(source - 1, heads) == sent:
        return 0, 0, 0
    shared = range(max(sent.start, wanted.start), min(sent.stop, wanted.stop))
    return shared.start - sent.start, shared.start - wanted.start, len(shared)


class _Demand(NamedTuple):
    contents: list[int]
    """For each rank of a prefill stage, an id of its heads and shard. Replicas have the same id."""
    wants: list[tuple[int, int, int, Part]]
    """A decode rank, the contents that it wants, how many ranks before it want them too, and the part."""


@functools.lru_cache(maxsize=64)
def _demand(pair: Pair) -> list[tuple[int, _Demand]]:
    pair.check()
    # Groups with more replicas come later, so that they can be read from ranks that are visited anyway.
    order = (Kind.STATE, Kind.ATTENTION, Kind.UNSHARDED, Kind.INDEXER)
    ordered = sorted(enumerate(pair.groups), key=lambda each: order.index(each[1].kind))
    return [(index, _group_demand(pair, index, group)) for index, group in ordered]


def _group_demand(pair: Pair, index: int, group: Group) -> _Demand:
    prefill, decode, _ = pair
    # State is split like attention with one head for each prefill TP rank.
    heads = prefill.tp if group.kind is Kind.STATE else group.heads
    sent, wanted = max(1, heads // prefill.tp), max(1, heads // decode.tp)
    shards = group.shards(prefill)
    contents = [
        prefill.heads(source, heads).start * shards + prefill.shard(source) % shards
        for source in range(prefill.stage_size)
    ]
    wants = []
    turns: Counter[int] = Counter()
    for reader in range(decode.tp):
        own_shard = reader % group.shards(decode)
        for shard in [0] if group.kind is Kind.STATE else series_by_source(pair, group, own_shard):
            for offset in range(wanted // sent):
                content = decode.heads(reader, heads)[offset * sent] * shards + shard
                wants.append((reader, content, turns[content], Part(index, shard, offset, wanted // sent)))
                turns[content] += 1
    return _Demand(contents, wants)
