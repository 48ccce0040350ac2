"""The planner against a brute-force model, which looks every token up as attention would."""

from collections import Counter
from itertools import pairwise, product

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kv_patches.dcp.layout import Group, Kind, Layout, Pair, Unservable
from kv_patches.dcp.planner import Transfer, plan

PORT = 30000


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


def heads_of(side, tp_rank, heads):
    first = tp_rank * heads // side.tp
    return list(range(first, first + max(1, heads // side.tp)))


def memory(side, rank, group, table, tokens):
    """{row: the (stage, head, token) of each of its slots, head by head} for one rank."""
    stage, rest = divmod(rank, side.tp * side.pcp)
    pcp_rank, tp_rank = divmod(rest, side.tp)
    if group.kind is Kind.STATE:
        # 720720 is a multiple of every TP size.
        width = 720720 // side.tp
        return {table[0]: [(stage, tp_rank * width, (tp_rank + 1) * width)]} if tokens else {}
    rows = {}
    for token in tokens:
        block, offset = divmod(token, side.block_size)
        if group.kind is Kind.INDEXER:
            physical = table[block // side.dcp] * side.dcp + block % side.dcp
        elif group.kind is Kind.UNSHARDED:
            physical = table[block]
        elif block % side.dcp == (tp_rank * side.pcp + pcp_rank) % side.dcp:
            physical = table[block // side.dcp]
        else:
            continue
        row = (physical * side.block_size + offset) // group.kernel_size
        kernel_block = token // group.kernel_size
        rows[row] = [(stage, head, kernel_block) for head in heads_of(side, tp_rank, group.heads)]
    return rows


@st.composite
def pairs(draw):
    prefill_tp = draw(st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16]))
    state = draw(st.booleans())
    heads = draw(st.sampled_from([1, 1, *divisors(prefill_tp), 2 * prefill_tp]))
    any_tp = heads == 1 and not state
    decode_tp = draw(st.integers(1, prefill_tp) if any_tp else st.sampled_from(divisors(prefill_tp)))
    assume(heads % decode_tp == 0 or decode_tp % heads == 0)
    pp, pcp = draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)]))
    kernel = draw(st.sampled_from([1, 2]))
    sizes = st.sampled_from([kernel, kernel, 2 * kernel, 3 * kernel, 4 * kernel])
    dcp = draw(st.sampled_from(divisors(max(1, prefill_tp // heads) * pcp)))
    prefill = Layout(prefill_tp, dcp, pp, pcp, draw(sizes))
    decode = Layout(decode_tp, draw(st.sampled_from(divisors(max(1, decode_tp // heads)))), 1, 1, draw(sizes))
    groups = [Group(Kind.ATTENTION, heads, kernel)]
    groups += [Group(Kind.INDEXER, 1, kernel)] * draw(st.booleans())
    groups += [Group(Kind.UNSHARDED, prefill_tp * decode_tp if not any_tp else 1, kernel, 1)] * draw(
        st.booleans()
    )
    groups += [Group(Kind.STATE, table=2)] * state
    return Pair(prefill, decode, tuple(draw(st.permutations(groups))))


@st.composite
def requests(draw):
    pair = draw(pairs())
    end = draw(st.integers(0, 150))
    span = pair.decode.block_size * pair.decode.dcp
    start = draw(st.sampled_from([0, 0, end, *range(0, end, span)]))
    shuffle = draw(st.randoms(use_true_random=True)).shuffle

    def tables():
        ids = list(range(1, 310))
        order = draw(st.sampled_from(["ascending", "descending", "random"]))
        if order != "ascending":
            ids.reverse() if order == "descending" else shuffle(ids)
        return [ids[:150], ids[150:300], ids[300:301]]

    return pair, Transfer(start, end, tables(), tables()), draw(st.integers(0, 20))


def check_contents(pair, transfer, result):
    prefill, decode, groups = pair
    for index, group in enumerate(groups):
        table = transfer.prefill_tables[group.table]
        held = [memory(prefill, rank, group, table, range(transfer.end)) for rank in range(prefill.size)]
        for rank, stage in product(range(decode.tp), range(prefill.pp)):
            tokens = range(transfer.start, transfer.end)
            wanted = memory(decode, rank, group, transfer.decode_tables[group.table], tokens)
            written = {}
            reads = [read for read in result.reads[rank] if (read.group, read.stage) == (index, stage)]
            for read in sorted(reads, key=lambda read: read.head_offset):
                for source, destination in zip(read.source, read.destination, strict=True):
                    slices = written.setdefault(destination, [])
                    assert len(slices) == read.head_offset < read.head_parts, "a gap, or a second write"
                    slices.append(held[read.port - PORT][source])
            got = {row: [slot for each in slices for slot in each] for row, slices in written.items()}
            assert {slot[0] for slots in got.values() for slot in slots} <= {stage}
            if group.kind is Kind.STATE:
                assert all(a[2] == b[1] for slots in got.values() for a, b in pairwise(slots))
                got = {row: [(0, slots[0][1], slots[-1][2])] for row, slots in got.items()}
            assert {row: [(0, *slot[1:]) for slot in slots] for row, slots in got.items()} == wanted


def check_signals(result, ports):
    assert set(result.awaited) == set(ports)
    assert Counter(port for sent in result.signals for port in sent) == result.awaited
    for reads, sent in zip(result.reads, result.signals, strict=True):
        assert sent, "a decode rank with no task never reports the request as loaded"
        assert len(set(sent)) == len(sent)
        assert {read.port for read in reads} <= set(sent)


@settings(max_examples=300)
@given(requests())
def test_every_byte_is_written_once_and_every_rank_is_released_after_its_last_reader(request):
    pair, transfer, spread = request
    result = plan(pair, transfer, PORT, spread=spread)
    check_contents(pair, transfer, result)
    check_signals(result, range(PORT, PORT + pair.prefill.size))


@settings(max_examples=150)
@given(requests(), st.randoms(use_true_random=True))
def test_only_ranks_that_hold_the_request_are_read_or_released(request, random):
    pair, transfer, spread = request
    prefill = pair.prefill._replace(dcp=1)
    pair = pair._replace(prefill=prefill)
    holders = []
    for group in pair.groups:
        replicas = {}
        for rank in range(prefill.stage_size):
            heads = prefill.tp if group.kind is Kind.STATE else group.heads
            replicas.setdefault(heads_of(prefill, rank % prefill.tp, heads)[0], []).append(rank)
        drawn = (random.sample(ranks, random.randint(1, len(ranks))) for ranks in replicas.values())
        holders.append(tuple(rank for ranks in drawn for rank in ranks))
    result = plan(pair, transfer, PORT, tuple(holders), spread)
    check_contents(pair, transfer, result)
    stages = range(PORT, PORT + prefill.size, prefill.stage_size)
    check_signals(result, {first + rank for first in stages for ranks in holders for rank in ranks})
    for read in (read for reads in result.reads for read in reads):
        assert (read.port - PORT) % prefill.stage_size in holders[read.group]


@given(requests())
def test_rows_that_are_neighbours_on_both_sides_are_next_to_each_other(request):
    pair, transfer, _ = request
    for read in (read for reads in plan(pair, transfer).reads for read in reads):
        copies = list(zip(read.source, read.destination, strict=True))
        possible = len(set(copies) & {(source + 1, destination + 1) for source, destination in copies})
        assert sum(after == (s + 1, d + 1) for (s, d), after in pairwise(copies)) == possible


def test_a_request_rejected_before_allocation_reads_nothing_and_releases_every_rank():
    pair = Pair(Layout(4, 2, pp=2), Layout(1), (Group(Kind.ATTENTION),))
    result = plan(pair, Transfer(0, 0, (), ()), PORT)
    assert result.reads == [[]]
    assert result.awaited == dict.fromkeys(range(PORT, PORT + 8), 1)


def test_requests_are_spread_over_all_replicas():
    pair = Pair(Layout(8, 2), Layout(1), (Group(Kind.ATTENTION),))
    transfer = Transfer(0, 256, [[1]], [[1, 2]])
    assert {read.port for spread in range(4) for read in plan(pair, transfer, spread=spread).reads[0]} == {
        *range(8)
    }


def test_each_dp_replica_has_its_own_run_of_ports():
    assert Layout(tp=4, pp=2).first_port(30000, dp_rank=3) == 30024


@pytest.mark.parametrize(
    ("prefill", "decode", "group", "reason"),
    [
        (Layout(4, 3), Layout(1), Group(Kind.ATTENTION), r"prefill DCP \(3\) does not divide its TP \(4\)"),
        (Layout(4), Layout(0), Group(Kind.ATTENTION), "must be positive"),
        (Layout(10**9), Layout(1), Group(Kind.ATTENTION), "over the limit"),
        (Layout(4, pp=2, pcp=2), Layout(1), Group(Kind.ATTENTION), "both PP and PCP"),
        (Layout(4), Layout(2, pp=2), Group(Kind.ATTENTION), "cannot have PP"),
        (Layout(4, 2), Layout(4), Group(Kind.ATTENTION, heads=4), "share a KV head"),
        (Layout(4), Layout(2), Group(Kind.ATTENTION, heads=6), "spread evenly"),
        (Layout(6), Layout(4), Group(Kind.ATTENTION, heads=12), "whole prefill ranks"),
        (Layout(3), Layout(2), Group(Kind.STATE), "multiple of the decode TP"),
        (Layout(block_size=64), Layout(), Group(Kind.ATTENTION), "not a multiple of the kernel block size"),
        (Layout(block_size=1 << 24), Layout(), Group(Kind.ATTENTION), "line up only after"),
        (Layout(), Layout(block_size=512), Group(Kind.ATTENTION), "need 2 prefill blocks .* there are 1"),
    ],
)
def test_a_transfer_that_cannot_be_made_is_refused_with_its_reason(prefill, decode, group, reason):
    with pytest.raises(Unservable, match=reason):
        plan(Pair(prefill, decode, (group,)), Transfer(0, 200, [[1]], [[1]]))
