"""Seeded schedules on every scheduler of the installed engines: on stock, with every patch, and with some."""

import importlib.util
import re

import pytest

pytest.importorskip("vllm.utils.hashing")

from tests.ut.simulation import selections
from tests.ut.simulation.selections import ALL, STOCK

WRONG, HUNG, DIED = "got the tokens", "never finished", "the engine died"
# What each patch's own fault looks like, and what a schedule must have to show it.
OWN_FAULTS = {
    "scheduler.stale-output": (f"{WRONG}|{DIED}|{HUNG}|logprobs", "overlap"),
    "scheduler.kv-delivery": ("handed off", "overlap"),
    "scheduler.streaming-input": (f"{WRONG}|{DIED}|{HUNG}", "session"),
    "scheduler.queued-session": (HUNG, "session"),
    "scheduler.reused-id": (WRONG, "reused id"),
    "scheduler.unwritten-blocks": (WRONG, "priority cache"),
    "scheduler.ascend-copies": (f"{WRONG}|{DIED}|{HUNG}|still taken", "old copy"),
    "scheduler.ascend-producer-preemption": (HUNG, "producer"),
    "worker.block-ownership": (f"freed under its|{DIED}", "transfer"),
    "worker.deferred-free": ("a step in flight wrote", "transfer"),
    "worker.window-deferred-free": ("a step in flight wrote", "transfer"),
    "worker.ascend-deferred-free": ("a step in flight wrote", "transfer"),
    "worker.failed-loads": (f"{WRONG}|{DIED}|token id -1|after its load failed", "failed load"),
    "worker.load-deadlock": (HUNG, "transfer"),
    "worker.rank-count": (f"freed under its|{WRONG}", "repeated report"),
    "worker.multi-connector-transfers": (f"freed under its|{WRONG}", "several connectors"),
}


@pytest.fixture(scope="module")
def results(pytestconfig):
    if pytestconfig.getoption("--all-selections"):
        return selections.run(120, every_selection=True)
    has_plugin = any(map(importlib.util.find_spec, ("vllm_ascend", "vllm_omni")))
    return selections.run(60 if has_plugin else 120, every_selection=False)


def faults(results, selection):
    return {seed: result["fault"] for seed, result in results[selection].items() if "fault" in result}


def is_fault_of_a_left_out_patch(selection, result, stock_faults):
    """It must be one that stock shows too, on other seeds."""
    left_out = [selection.partition(",-")[2]] if "," in selection else OWN_FAULTS.keys() - {selection}
    return any(
        trait in result["traits"]
        and all(re.search(symptom, each) for each in (result["fault"], stock_faults))
        for symptom, trait in (OWN_FAULTS[name] for name in left_out if name in OWN_FAULTS)
    )


def test_with_every_patch_each_stream_equals_the_request_run_alone_and_nothing_hangs_or_leaks(results):
    assert faults(results, ALL) == {}
    assert sum(result["preempts"] for result in results[ALL].values()) > len(results[ALL]) / 5


def test_no_selection_fails_a_seed_that_stock_serves(results):
    on_stock = faults(results, STOCK)
    assert 0 < len(on_stock) < 0.8 * len(results[STOCK]), "stock must fail some seeds, and serve many"
    harm = {
        (selection, seed): fault
        for selection in results.keys() - {STOCK, ALL}
        for seed, fault in faults(results, selection).items()
        if not is_fault_of_a_left_out_patch(selection, results[selection][seed], "\n".join(on_stock.values()))
    }
    assert harm == {}


@pytest.mark.parametrize(
    ("selection", "fault", "traits", "on_stock", "is_excused"),
    [
        ("all,-scheduler.streaming-input", DIED, ["session"], DIED, True),
        ("all,-scheduler.streaming-input", DIED, ["overlap"], DIED, False),
        ("all,-scheduler.streaming-input", DIED, ["session"], "handed off", False),
        ("all,-scheduler.kv-delivery", WRONG, ["overlap"], WRONG, False),
        ("scheduler.kv-delivery", "handed off", ["overlap"], "handed off", False),
    ],
)
def test_only_a_left_out_patchs_own_fault_is_excused(selection, fault, traits, on_stock, is_excused):
    assert is_fault_of_a_left_out_patch(selection, {"fault": fault, "traits": traits}, on_stock) is is_excused
