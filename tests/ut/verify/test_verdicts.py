import pytest

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.assessment import Assessment, State
from kv_patches.verify.outcome import Check, Outcome, Result, Verdict

OK, FAULT, SKIPPED, ERROR = Result


@pytest.mark.parametrize(
    ("state", "off", "on", "verdict", "failed"),
    [
        (State.APPLIED, FAULT, OK, Verdict.FIXED, False),
        (State.APPLIED, FAULT, FAULT, Verdict.REMAINS, True),
        (State.APPLIED, OK, FAULT, Verdict.REMAINS, True),
        (State.APPLIED, OK, OK, Verdict.NOT_REPRODUCED, False),
        (State.APPLIED, ERROR, OK, Verdict.ERROR, True),
        (State.APPLIED, ERROR, ERROR, Verdict.ERROR, True),
        (State.APPLIED, SKIPPED, SKIPPED, Verdict.NOT_CHECKED, False),
        (State.NOT_NEEDED, OK, OK, Verdict.NOT_NEEDED, False),
        (State.NOT_NEEDED, FAULT, FAULT, Verdict.REMAINS, True),
        (State.NOT_NEEDED, ERROR, ERROR, Verdict.NOT_CHECKED, False),
        (State.INCOMPATIBLE, OK, OK, Verdict.NOT_REPRODUCED, True),
    ],
)
def test_the_two_outcomes_decide_the_verdict(state, off, on, verdict, failed):
    check = Check(Assessment(CATALOGUE.patches[0], state, ""), Outcome(off, ""), Outcome(on, ""))
    assert (check.verdict, check.failed) == (verdict, failed)
