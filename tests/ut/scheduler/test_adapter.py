"""The adapter and its rules on the real scheduler, with each step's reports given by hand."""

import functools
import inspect
import time
from collections import Counter
from unittest import mock

import pytest

pytest.importorskip("vllm.v1.core.sched.async_scheduler")
pytest.importorskip("vllm.utils.hashing")

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.outputs import KVConnectorOutput

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime import state_of, wrap
from kv_patches.runtime.assessment import State, assess_all
from kv_patches.runtime.build import Build
from kv_patches.scheduler import releases
from kv_patches.scheduler.adapter import Adapter
from kv_patches.scheduler.block_ownership import PATIENCE_SECONDS
from kv_patches.scheduler.rules import ENABLED
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup, free_blocks

pytestmark = pytest.mark.patch("worker.block-ownership")

LOADED, SAVED = {"finished_recving": {"a"}}, {"finished_sending": {"a"}}


class Engine(Driver):
    def __init__(self, role="kv_consumer", failure_policy="fail", **setup):
        transfer = role and peer.transfer(role, policy=failure_policy)
        super().__init__(Setup(**{"async_scheduling": False, "transfer": transfer, **setup}))
        self.outputs = []

    def add(self, name, length, max_tokens=1, loads=False, **arguments):
        transfers = peer.Transfers(peer.Load(length - 1)) if loads else None
        self.add_request(name, [1] * length, max_tokens, transfers, **arguments)

    def end_step(self, *args, **fields):
        self.outputs += super().end_step(*args, **fields)

    def tokens(self):
        return Counter(output.request_id for output in self.outputs for _ in output.new_token_ids)

    def wrapped(self):
        """By name, what is directly behind each method that the scheduler instance overrides."""
        own = vars(self.scheduler).items()
        return {name: value.__wrapped__ for name, value in own if hasattr(value, "__wrapped__")}

    def rename_connector(self, name):
        connector = self.scheduler.connector
        connector.__class__ = type(name, (type(connector),), {})


def session_ahead_of_a_load(engine):
    """Each fits a pool of six alone."""
    engine.add("session", 4, resumable=True)
    engine.run_steps()
    engine.add("a", 12, loads=True)
    engine.run_steps()
    engine.add("session", 12, resumable=True)
    engine.run_steps(**LOADED)
    engine.run_steps(8)


def fail_a_sync_load(engine):
    """With a later step in flight, so that the request must start again."""
    with mock.patch.object(engine.scheduler.connector, "get_num_new_matched_tokens", return_value=(4, False)):
        engine.add("b", 6, 4)
        first, second = engine.scheduler.schedule(), engine.scheduler.schedule()
    blocks = engine.scheduler.kv_cache_manager.get_block_ids("b")[0]
    engine.end_step(first, KVConnectorOutput(invalid_block_ids={blocks[0]}))
    engine.end_step(second, KVConnectorOutput())
    engine.run_steps(8)


def aborted_during_its_load(connector_name):
    engine = Engine(pool=4)
    engine.rename_connector(connector_name)
    engine.scheduler.connector.request_finished_all_groups = lambda request, block_ids: (True, None)
    engine.add("a", 8, loads=True)
    engine.run_steps()
    engine.abort("a")
    engine.run_steps()
    return engine


@pytest.fixture
def skip_ahead(monkeypatch):
    now = time.monotonic
    return lambda seconds: monkeypatch.setattr(time, "monotonic", lambda: now() + seconds)


def test_each_method_has_one_wrapper_and_traffic_adds_none():
    engine = Engine(pool=6, async_scheduling=True, failure_policy="recompute")
    before = engine.wrapped()
    assert {"schedule", "update_from_output", "_free_request"} <= before.keys()
    fail_a_sync_load(engine)
    session_ahead_of_a_load(engine)
    assert engine.wrapped() == before
    assert not any(isinstance(inner, functools.partial) for inner in before.values())


def test_a_server_with_no_connector_and_no_overlap_runs_only_the_rule_for_sessions():
    assert Engine(role=None).wrapped().keys() == {"schedule", "_update_request_as_session"}


def test_a_server_with_no_connector_runs_no_rule_for_transfers():
    rules = state_of(Engine(role=None, async_scheduling=True).scheduler, Adapter).rules
    assert rules["scheduler.reused-id"]
    for_transfers = ["scheduler.kv-delivery", *(name for name in rules if name.startswith("worker."))]
    assert not any(rules[name] for name in for_transfers)


def test_the_adapter_knows_every_rule_that_is_enabled():
    assert state_of(Engine().scheduler, Adapter).rules.keys() >= ENABLED


def test_an_argument_that_a_vendor_adds_reaches_every_wrapped_method(monkeypatch):
    engine = Engine(pool=6, async_scheduling=True, failure_policy="recompute")
    scheduler, called = engine.scheduler, set()
    for name in [name for name, inner in engine.wrapped().items() if inspect.ismethod(inner)]:
        stock = getattr(type(scheduler), name)

        def vendors(self, *args, vendor, name=name, stock=stock, **kwargs):
            called.add(name)
            return stock(self, *args, **kwargs)

        monkeypatch.setattr(type(scheduler), name, vendors)
        wrap(scheduler, name, lambda inner, *args, **kwargs: inner(*args, **kwargs, vendor=1))
    fail_a_sync_load(engine)
    session_ahead_of_a_load(engine)
    assert engine.tokens() == {"b": 4, "session": 2, "a": 1}
    assert {"schedule", "_handle_invalid_blocks", "_free_blocks", "_connector_finished"} <= called


def test_a_session_that_gives_up_its_blocks_lets_a_finished_load_run():
    session_ahead_of_a_load(engine := Engine(pool=6))
    assert engine.tokens() == {"session": 2, "a": 1}


def test_a_request_that_gave_up_its_blocks_does_not_wait_for_a_load_that_never_starts():
    engine = Engine(pool=6)
    connector, asked = engine.scheduler.connector, set()

    def offer_again(match, request, computed):
        # As NIXL does for a request that brought remote blocks to a prefill server.
        again = request.request_id in asked
        asked.add(request.request_id)
        return (4, True) if again else match(request, computed)

    wrap(connector, "get_num_new_matched_tokens", offer_again)
    session_ahead_of_a_load(engine)
    assert engine.tokens() == {"session": 2, "a": 1}


def test_sessions_keep_their_blocks_under_a_connector_that_would_save_from_them(monkeypatch, log):
    monkeypatch.setattr(peer, "PeerConnector", type("LMCacheMPConnector", (peer.PeerConnector,), {}))
    assert state_of(Engine().scheduler, Adapter).sessions is None
    assert "scheduler.queued-session stands aside" in log.text


def test_the_connector_hears_of_the_preemption_that_restarts_a_damaged_request():
    engine, heard = Engine(async_scheduling=True, failure_policy="recompute"), []

    def listen(build, scheduler_output):
        heard.extend(scheduler_output.preempted_req_ids or ())
        return build(scheduler_output)

    wrap(engine.scheduler.connector, "build_connector_meta", listen)
    fail_a_sync_load(engine)
    assert heard == ["b"]


def test_a_request_does_not_get_the_prompt_logprobs_of_the_last_one_with_its_id():
    engine = Engine(async_scheduling=True)
    engine.add("a", 4)
    old = engine.scheduler.schedule()
    engine.abort("a")
    engine.add("a", 4)
    engine.end_step(old, prompt_logprobs_dict={"a": "of the old prompt"})
    engine.run_steps()
    assert [output.new_prompt_logprobs_tensors for output in engine.outputs] == [None]


def test_a_rule_that_is_left_out_does_not_come_along_with_another(monkeypatch):
    monkeypatch.setattr("kv_patches.scheduler.adapter.ENABLED", ENABLED & {"scheduler.reused-id"})
    engine = Engine(async_scheduling=True)
    of_other_rows = {"_update_from_kv_xfer_finished", "_update_request_as_session"}
    assert engine.wrapped().keys() - of_other_rows == {"schedule", "update_from_output", "add_request"}
    assert state_of(engine.scheduler, Adapter).logprobs is None


@pytest.mark.parametrize("only_report", [LOADED, SAVED])
def test_an_unknown_connectors_first_report_frees_an_aborted_load_as_on_stock(only_report):
    engine = aborted_during_its_load("ThirdPartyConnector")
    engine.run_steps(**only_report)
    assert (free_blocks(engine.scheduler), engine.scheduler.requests) == (4, {})


def test_an_unknown_connector_that_has_sent_both_reports_has_both_awaited(log):
    engine = aborted_during_its_load("ThirdPartyConnector")
    engine.run_steps(**SAVED)
    engine.run_steps(**LOADED)
    assert "both reports are awaited" in log.text
    engine.add("a", 8, loads=True)
    engine.run_steps()
    engine.abort("a")
    engine.run_steps(**SAVED)
    assert free_blocks(engine.scheduler) == 2
    engine.run_steps(**LOADED)
    assert free_blocks(engine.scheduler) == 4


def test_an_unknown_connectors_load_is_not_ended_by_the_save_of_its_sibling():
    # In place of --disable-hybrid-kv-cache-manager, which 0.18's MultiConnector asks for.
    with mock.patch("vllm.distributed.kv_transfer.kv_connector.factory.supports_hma", return_value=True):
        engine = Engine(pool=4, transfer=peer.transfer(children=2))
    loader, saver = engine.scheduler.connector._connectors
    loader.__class__ = type("ThirdPartyConnector", (type(loader),), {})
    loader.peer.scripts["a"] = saver.peer.scripts["a"] = peer.Transfers(peer.Load(7), (peer.Save(child=1),))
    saver.child = 1
    engine.add("a", 8)
    engine.run_steps()
    engine.abort("a")
    engine.run_steps(**SAVED)
    assert free_blocks(engine.scheduler) == 2
    engine.run_steps(**LOADED)
    assert free_blocks(engine.scheduler) == 4


def test_blocks_are_not_held_for_ever_for_a_save_that_is_never_reported(skip_ahead, log):
    engine = aborted_during_its_load("MooncakeConnector")
    engine.run_steps(**LOADED)
    skip_ahead(PATIENCE_SECONDS - 10)
    engine.run_steps()
    assert free_blocks(engine.scheduler) == 2
    skip_ahead(PATIENCE_SECONDS)
    engine.run_steps()
    assert (free_blocks(engine.scheduler), engine.scheduler.has_requests()) == (4, False)
    assert "no longer waiting" in log.text


def test_a_load_whose_connector_always_reports_is_awaited_without_limit(skip_ahead):
    engine = aborted_during_its_load("MooncakeConnector")
    engine.run_steps(**SAVED)
    skip_ahead(10**6)
    engine.run_steps()
    assert free_blocks(engine.scheduler) == 2
    engine.run_steps(**LOADED)
    assert free_blocks(engine.scheduler) == 4


def test_lmcache_frees_an_aborted_load_with_the_report_of_the_load_alone():
    engine = aborted_during_its_load("LMCacheMPConnector")
    engine.run_steps(**LOADED)
    assert free_blocks(engine.scheduler) == 4


@pytest.mark.skipif(not releases.SLEEPS_ON_HOLDS.holds(Build.installed()), reason="this build polls itself")
def test_polling_rests_between_steps_without_the_engines_loop_and_stops_for_a_pause():
    engine = aborted_during_its_load("MooncakeConnector")
    with mock.patch("time.sleep") as sleep:
        engine.run_steps(3)
    assert (sleep.call_count, engine.scheduler.has_requests()) == (3, True)
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    assert not engine.scheduler.has_requests()


@pytest.mark.skipif(releases.SLEEPS_ON_HOLDS.holds(Build.installed()), reason="this build does not poll")
def test_an_engine_that_polls_by_itself_rests_no_longer_than_on_stock():
    engine = aborted_during_its_load("MooncakeConnector")
    with mock.patch("time.sleep") as sleep:
        engine.run_steps(3)
    assert (sleep.call_count, engine.scheduler.has_requests()) == (0, True)


def test_a_left_out_rule_that_still_runs_is_said_to_and_for_whom():
    selection = CATALOGUE.select("all,-scheduler.prompt-logprobs")
    found = {each.patch.name: each for each in assess_all(CATALOGUE, Build.installed(), selection)}
    left_out = found["scheduler.prompt-logprobs"]
    assert left_out.state is State.DISABLED
    assert "worker.failed-loads" in left_out.reason
