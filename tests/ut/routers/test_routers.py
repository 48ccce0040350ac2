"""Seeded clients behind each router, on stock and with every patch. `compare.py` runs more, or one alone."""

import importlib.util

import pytest

pytest.importorskip("vllm.utils.hashing")

from tests.ut.routers import compare

pytestmark = pytest.mark.patch("worker.nixl-parameters", "worker.mooncake-parameters")


@pytest.fixture(scope="module")
def runs(pytestconfig):
    seeds = 10 if importlib.util.find_spec("vllm_ascend") else 5
    return compare.results(seeds * (4 if pytestconfig.getoption("--all-selections") else 1))


def test_patched_serves_and_loads_all_that_stock_does_and_nothing_is_wrong_or_hangs_or_leaks(runs):
    found = {name: list(compare.complaints(*both)) for name, both in runs.items()}
    assert {name: complaints for name, complaints in found.items() if complaints} == {}


def test_the_schedules_have_much_that_stock_serves_and_some_that_it_does_not(runs):
    pairs = [
        pair
        for stock, patched in runs.values()
        for pair in zip(stock["clients"], patched["clients"], strict=True)
    ]
    compared = [ours for theirs, ours in pairs if compare.is_owed(theirs, ours) and ours["loaded"]]
    assert len(compared) > len(pairs) / 3
    assert any(each["samples"] > 1 for each in compared)
    assert any(max(each["legs"]) > 1 for each in compared), "no leg was sent again"
    assert any(ours["outcome"] == "left" for _, ours in pairs)
    assert any(theirs["outcome"] in ("wrong", "hangs") for theirs, _ in pairs)


def run_with(**client):
    loaded = {"outcome": "right", "loaded": 18, "computed": 2, "samples": 2}
    usual = {"luck": [], "abandoned": False}
    return {"clients": [loaded | usual | client], "taken": 0, "needs_a_timeout": False, "refusals": []}


@pytest.mark.parametrize(
    ("stock", "patched", "is_worse"),
    [
        (run_with(), run_with(), False),
        (run_with(), run_with(loaded=17, computed=3), True),
        (run_with(), run_with(outcome="error: the decode leg failed"), True),
        (run_with(outcome="wrong"), run_with(loaded=0, computed=20), False),
        (run_with(outcome="wrong"), run_with(outcome="wrong"), True),
        (run_with(luck=["repeated"]), run_with(luck=["repeated"], loaded=0, computed=20), False),
        (run_with(), run_with() | {"needs_a_timeout": True}, True),
        (run_with(), run_with(abandoned=True) | {"needs_a_timeout": True}, False),
        (run_with(), run_with(abandoned=True) | {"taken": 1}, True),
        (run_with(), run_with() | {"refusals": ["refused the hand-off"]}, True),
    ],
)
def test_a_right_answer_with_fewer_tokens_loaded_counts_as_worse(stock, patched, is_worse):
    assert any(compare.complaints(stock, patched)) is is_worse
