"""With DCP and the recompute scheduler, a decode server computes the last token of each loaded prompt."""

import pytest

from tests.e2e.ascend.layouts import DCP2, PROMPTS, Outcome, assert_loads_and_answers_rightly, outcome

pytestmark = [pytest.mark.patch("dcp.short-recompute"), pytest.mark.devices(DCP2.ranks)]
RECOMPUTE_SCHEDULER = ("--additional-config", '{"recompute_scheduler_enable": true}')


@pytest.mark.parametrize("name", ["gqa1", "mla"])
def test_a_patched_pair_equals_a_single_server(name, pair_of, expected):
    pair = pair_of(name, DCP2, DCP2, decode_arguments=RECOMPUTE_SCHEDULER)
    assert_loads_and_answers_rightly(pair, expected(PROMPTS, model=name))


@pytest.mark.parametrize(
    ("name", "patches", "known"),
    [
        ("gqa1", "0", Outcome.WRONG),
        ("gqa1", "all,-dcp.short-recompute", Outcome.WRONG),
        # The MLA builder of 0.27.1rc1 asks with its own config.
        ("mla", "0", Outcome.RIGHT),
    ],
)
def test_a_pair_without_the_patch_has_its_known_outcome(name, patches, known, pair_of, expected):
    pair = pair_of(name, DCP2, DCP2, decode_arguments=RECOMPUTE_SCHEDULER, patches=patches)
    assert outcome(pair, expected(PROMPTS, model=name)) == known
