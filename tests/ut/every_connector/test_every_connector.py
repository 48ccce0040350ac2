"""Each connector of the installed engine, and a strict one that no patch knows, on stock and patched."""

import importlib.util
import re

import pytest

pytest.importorskip("vllm.utils.hashing")
if importlib.util.find_spec("vllm_omni"):
    pytest.skip("vllm-omni's connectors are not KV connectors", allow_module_level=True)

from kv_patches.runtime import ASCEND, VLLM, release
from kv_patches.runtime.build import Build
from tests.ut.every_connector.compare import PATCHED, STOCK, STRICT, compare
from tests.ut.every_connector.table import QUIET, installed_rows

ROWS = installed_rows()
# The simulation's own schedules, with PP and logprobs, do not run on 0.36 yet.
TITLES = [*ROWS, *[STRICT] * release(VLLM, "<0.36").holds(Build.installed())]
every = pytest.mark.parametrize("title", TITLES)


@pytest.fixture(scope="module")
def results(pytestconfig):
    return compare(24 if pytestconfig.getoption("--all-selections") else 8, *TITLES)


def faults(outcomes):
    return {seed: outcome["fault"] for seed, outcome in enumerate(outcomes) if "fault" in outcome}


def is_left_as_on_stock(title, outcome):
    if title == STRICT:  # scheduler.queued-session stands aside for an unknown connector.
        return outcome.get("sessions") and "never finished" in outcome["fault"]
    return ROWS[title].own_fault and re.search(ROWS[title].own_fault, outcome["fault"])


@every
def test_with_the_patches_every_answer_is_right_and_nothing_dies_hangs_or_leaks(results, title):
    outcomes = results[PATCHED][title]
    found = faults(outcomes)
    assert {seed: found[seed] for seed in found if not is_left_as_on_stock(title, outcomes[seed])} == {}


@every
def test_what_stock_serves_is_served(results, title):
    pairs = enumerate(zip(results[STOCK][title], results[PATCHED][title], strict=True))
    harm = {
        seed: patched
        for seed, (stock, patched) in pairs
        if "fault" not in stock and ("fault" in patched or set(patched["errors"]) - set(stock["errors"]))
    }
    assert harm == {}


@every
def test_stock_makes_no_call_that_is_forbidden_to_the_patches(results, title):
    calls = [fault for fault in faults(results[STOCK][title]).values() if "no stock release" in fault]
    if release(ASCEND, "<0.22").holds(Build.installed()):
        # Its balance scheduler forgets a load that has ended. scheduler.ascend-copies mends that fault.
        calls = [call for call in calls if "asked for an offer while it had its KV" not in call]
    assert calls == []


@pytest.mark.parametrize("title", ROWS)
def test_with_room_for_all_as_much_is_loaded_as_on_stock(results, title):
    stock, patched = (results[selection][title][QUIET]["loaded"] for selection in (STOCK, PATCHED))
    assert patched == stock


@every
def test_the_schedules_starve_abort_and_fail(results, title):
    counts = ["preempted", "aborted"] + ([] if title in ROWS and ROWS[title].never_loads else ["failed"])
    assert [count for count in counts if not any(each.get(count) for each in results[PATCHED][title])] == []
