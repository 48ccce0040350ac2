from itertools import permutations

import pytest

from kv_patches.scheduler.block_ownership import Hold, Holds, Report


@pytest.mark.parametrize("order", list(permutations(Hold)))
def test_only_the_last_transfer_frees(order):
    holds = Holds()
    for transfer in Hold:
        holds.add("a", transfer)
    assert [holds.end("a", transfer) for transfer in order] == [Report.NOT_LAST, Report.NOT_LAST, Report.LAST]


def test_a_repeated_report_does_not_end_another_hold():
    holds = Holds()
    holds.add("a", Hold.LOAD)
    holds.add("a", Hold.SAVE)
    assert [holds.end("a", Hold.LOAD) for _ in range(2)] == [Report.NOT_LAST, Report.LATE]


def test_a_request_that_the_engine_keeps_for_its_own_reason_is_freed_once():
    holds = Holds()
    assert [holds.end("a", Hold.LOAD), holds.end("a", Hold.SAVE)] == [Report.LAST, Report.LATE]
