"""A connector that no patch knows gets stock's calls at stock's time, or its request fails."""

from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.engine import proved
from kv_patches.runtime import wrap
from kv_patches.scheduler.waiting import MOST_LOADS
from kv_patches.verify import Fault
from kv_patches.verify.harness.engine import HAS_V1_RUNNER, Setup, make_scheduler
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers, transfer
from kv_patches.verify.harness.server.answers import VOCABULARY
from kv_patches.verify.harness.simulation import Scenario
from tests.ut.every_connector.strict import StrictConnector, StrictSimulation
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("worker.failed-loads")
with_v1 = pytest.mark.skipif(not HAS_V1_RUNNER, reason="only the V1 runner can go back")
IS_STOCKS_RULE = not before("0.36")
"""From 0.36 the engine itself starts a request again after a failed load, and declines its next offer."""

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
    assert (done.errors, done.preemptions) == ((set(), 1) if IS_STOCKS_RULE else ({"a"}, 0))


@pytest.mark.parametrize(("heals", "loads", "errors"), [(True, 1, set()), (False, MOST_LOADS, {"a"})])
def test_a_failed_async_load_is_tried_again_but_not_for_ever(heals, loads, errors):
    done = run(Setup(), job("a", 12, 4, Transfers(replace(ALWAYS_FAILS, sync=False, heals=heals))))
    assert (len(done.peer.failed), done.errors) == ((1, set()) if IS_STOCKS_RULE else (loads, errors))


@pytest.mark.patch("worker.load-deadlock")
def test_of_two_loads_that_block_each_other_the_last_fails_and_is_not_asked_for_again():
    done = run(Setup(pool=4, draft_tokens=2), *(job(name, 8, 1, Transfers(Load(8))) for name in "ab"))
    # The newest releases keep room for the draft tokens, and so start one load at a time.
    assert len(done.errors) == (not hasattr(done.scheduler, "_spec_decode_step_blocks"))


def test_the_blocks_of_an_aborted_load_return_with_its_one_report():
    aborted = job("a", 56, 4, Transfers(Load(52, ticks=(4,))), aborts=2)
    assert not run(Setup(pool=16), aborted, job("b", 30, 4, arrives=3)).errors


@pytest.mark.skipif(IS_STOCKS_RULE, reason="every connector gets both from the engine")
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


@with_v1
def test_an_embedding_goes_back_in_its_prefill_and_is_not_loaded_for_ever():
    done = run(Setup(pooling=True, token_budget=8), job("a", 40, None, Transfers(ALWAYS_FAILS)))
    assert (done.preemptions, len(done.peer.failed)) == (0, 1)


@pytest.mark.parametrize("kept", [None, 2, ["a host"], {"a host": 1}], ids=str)
def test_it_may_keep_anything_under_the_name_of_multi_connectors_children(kept):
    own = {"kv_connector": "StrictConnector", "kv_connector_module_path": StrictConnector.__module__}
    with wrap(
        StrictConnector, "__init__", lambda init, self: (init(), vars(self).update(_connectors=kept))[0]
    ):
        assert make_scheduler(Setup(transfer=transfer() | own)).connector._connectors is kept


STOPS_AT_ONCE = job("a", 5, 4, later_chunks=((1, 2, 3, 4, 5, 6, 7),), stops=tuple(range(VOCABULARY)))


@pytest.mark.patch("scheduler.streaming-input")
def test_a_session_goes_on_while_its_window_has_every_block_of_the_turn():
    assert not run(Setup(windows=(32,)), STOPS_AT_ONCE).errors


@with_v1
@pytest.mark.patch("scheduler.streaming-input")
def test_a_hybrid_session_goes_on_if_its_last_step_accepted_no_draft():
    setup = Setup(recurrent=True, draft_tokens=1, async_scheduling=False)
    assert not run(setup, job("a3", 5, 4, later_chunks=((1, 2, 3), (4, 5)))).errors


@with_v1
@pytest.mark.patch("scheduler.streaming-input")
def test_a_session_that_fails_as_its_next_input_arrives_is_in_no_step():
    """That step would put blocks in the prefix cache that were computed from a wrong state."""
    served = StrictSimulation(Scenario(Setup(recurrent=True, prefix_caching=True), (STOPS_AT_ONCE,)))

    def schedule(inner):
        batch = inner()
        assert batch.num_scheduled_tokens.keys() <= served.scheduler.requests.keys()
        return batch

    wrap(served.scheduler, "schedule", schedule)
    for _ in range(20):
        served.step()
    assert served.errors == {"a"}
