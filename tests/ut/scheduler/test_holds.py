from itertools import permutations

import pytest

from kv_patches.scheduler.holds import Holds, Report, Transfer


@pytest.mark.parametrize("order", list(permutations(Transfer)))
def test_only_the_last_transfer_frees(order):
    holds = Holds()
    for transfer in Transfer:
        holds.add("a", transfer)
    assert [holds.end("a", transfer) for transfer in order] == [Report.NOT_LAST, Report.NOT_LAST, Report.LAST]


def test_a_repeated_report_does_not_end_another_hold():
    holds = Holds()
    holds.add("a", Transfer.LOAD)
    holds.add("a", Transfer.SAVE)
    assert [holds.end("a", Transfer.LOAD) for _ in range(2)] == [Report.NOT_LAST, Report.LATE]


def test_a_request_that_the_engine_keeps_for_its_own_reason_is_freed_once():
    holds = Holds()
    assert [holds.end("a", Transfer.LOAD), holds.end("a", Transfer.SAVE)] == [Report.LAST, Report.LATE]
