"""A connector that no patch knows gets stock's calls at stock's time, or its request fails."""

from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.scheduler import proved
from kv_patches.scheduler.waiting import MOST_LOADS
from kv_patches.verify import Fault
from kv_patches.verify.harness.engine import HAS_V1_RUNNER, Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Scenario
from tests.ut.every_connector.strict import StrictConnector, StrictSimulation

pytestmark = pytest.mark.patch("worker.failed-loads")
with_v1 = pytest.mark.skipif(not HAS_V1_RUNNER, reason="only the V1 runner can go back")

ALWAYS_FAILS = Load(8, sync=True, fails_on=(0,), again=True)


def run(setup, *jobs):
    return StrictSimulation(Scenario(setup, jobs)).run()


@with_v1
@pytest.mark.parametrize(("is_async", "length"), [(True, 40), (False, 40), (False, 12)])
def test_a_failed_load_is_computed_in_place_where_stock_does_that_rightly(is_async, length):
    done = run(Setup(async_scheduling=is_async, token_budget=8), job("a", length, 4, Transfers(ALWAYS_FAILS)))
    assert (done.errors, done.preemptions, len(done.peer.failed)) == (set(), 0, 1)


@with_v1
def test_a_request_that_shares_a_failed_load_goes_back_with_it():
    prompt, setup = tuple(range(20)), Setup(async_scheduling=False, prefix_caching=True)
    loader = job("a", 20, 4, Transfers(ALWAYS_FAILS), prompt=prompt)
    assert not run(setup, loader, job("b", 20, 4, prompt=prompt)).errors


def test_a_request_that_could_only_start_again_fails_alone():
    done = run(Setup(v2_runner=True), job("a", 12, 4, Transfers(ALWAYS_FAILS)), job("b", 9, 6))
    assert (done.errors, done.preemptions) == ({"a"}, 0)


@pytest.mark.parametrize(("heals", "loads", "errors"), [(True, 1, set()), (False, MOST_LOADS, {"a"})])
def test_a_failed_async_load_is_tried_again_but_not_for_ever(heals, loads, errors):
    done = run(Setup(), job("a", 12, 4, Transfers(replace(ALWAYS_FAILS, sync=False, heals=heals))))
    assert (len(done.peer.failed), done.errors) == (loads, errors)


@pytest.mark.patch("worker.load-deadlock")
def test_of_two_loads_that_block_each_other_the_last_fails_and_is_not_asked_for_again():
    done = run(Setup(pool=4, draft_tokens=2), *(job(name, 8, 1, Transfers(Load(8))) for name in "ab"))
    # The newest releases keep room for the draft tokens, and so start one load at a time.
    assert len(done.errors) == (not hasattr(done.scheduler, "_spec_decode_step_blocks"))


def test_the_blocks_of_an_aborted_load_return_with_its_one_report():
    aborted = job("a", 56, 4, Transfers(Load(52, ticks=(4,))), aborts=2)
    assert not run(Setup(pool=16), aborted, job("b", 30, 4, arrives=3)).errors


@pytest.mark.parametrize(
    ("table", "load", "complaint"),
    [
        ("DECLINED", replace(ALWAYS_FAILS, sync=False), "was given 0 of the 8 tokens on offer"),
        ("RESTARTED", ALWAYS_FAILS, "was made to start again"),
    ],
)
def test_the_strict_connector_fails_on_what_only_a_proved_one_may_get(monkeypatch, table, load, complaint):
    monkeypatch.setattr(proved, table, {StrictConnector.__module__})
    with pytest.raises(Fault, match=complaint):
        run(Setup(v2_runner=True), job("a", 12, 4, Transfers(load)))
