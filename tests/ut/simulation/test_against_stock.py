"""Seeded schedules on every scheduler of the installed engines: on stock, with every patch, and with some."""

import importlib.util

import pytest

pytest.importorskip("vllm.utils.hashing")

from tests.ut.simulation import selections
from tests.ut.simulation.selections import ALL, BACKPORTS, OBSERVE, STOCK
from tests.ut.simulation.stock_limits import before

# Up to 0.23, stock frees blocks that a step in flight writes to, and escapes harm only if no load takes them
# in time. Each of these patches, with no other, changes when a load starts. worker.deferred-free is the cure.
RACE = "a step in flight wrote to blocks that the load"
EXCEPTIONS = dict.fromkeys(["scheduler.kv-delivery", "worker.load-deadlock"], RACE) if before("0.24") else {}


@pytest.fixture(scope="module")
def results(pytestconfig):
    if pytestconfig.getoption("--all-selections"):
        return selections.run(120, every_selection=True)
    has_plugin = any(map(importlib.util.find_spec, ("vllm_ascend", "vllm_omni")))
    return selections.run(60 if has_plugin else 120, every_selection=False)


def faults(results, selection):
    return {seed: result["fault"] for seed, result in results[selection].items() if "fault" in result}


def lost_loads(results):
    """The tokens that a request loaded, on stock and under a selection that loaded fewer."""
    return {
        (selection, seed, name): (on_stock, tokens)
        for selection in results.keys() - {STOCK}
        for seed, result in results[selection].items()
        for name, tokens in result.get("loaded", {}).items()
        if tokens < (on_stock := results[STOCK][seed].get("loaded", {}).get(name, 0))
    }


def test_with_every_patch_each_stream_equals_the_request_run_alone_and_nothing_hangs_or_leaks(results):
    assert faults(results, ALL) == {}
    assert sum(result["preempts"] for result in results[ALL].values()) > len(results[ALL]) / 5


def test_no_selection_fails_a_seed_that_stock_serves(results):
    on_stock = faults(results, STOCK)
    assert 0 < len(on_stock) < 0.8 * len(results[STOCK]), "stock must fail some seeds, and serve many"
    harm = {
        (selection, seed): fault
        for selection in results.keys() - {STOCK}
        for seed, fault in faults(results, selection).items()
        if seed not in on_stock and not (selection in EXCEPTIONS and fault.startswith(EXCEPTIONS[selection]))
    }
    assert harm == {}


def test_every_selection_loads_what_stock_loads(results):
    assert sum(any(result.get("loaded", {}).values()) for result in results[STOCK].values()) >= 3
    assert lost_loads(results) == {}


def test_observe_changes_no_run_whether_stock_serves_it_or_not(results):
    assert results[OBSERVE] == results[STOCK]


@pytest.mark.patch("scheduler.kv-delivery")
def test_the_backports_serve_seeds_that_stock_fails(results):
    assert faults(results, BACKPORTS).keys() < faults(results, STOCK).keys()
