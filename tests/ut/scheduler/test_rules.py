"""The smallest case of each rule, on the installed release's own scheduler."""

from types import SimpleNamespace

import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector

from kv_patches.engine import proved
from kv_patches.runtime import wrap
from kv_patches.verify import Fault
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup, free_blocks, make_config, make_scheduler
from kv_patches.verify.harness.jobs import Job, job
from kv_patches.verify.harness.server.answers import END_OF_THOUGHT
from kv_patches.verify.harness.server.loop import Pause
from kv_patches.verify.harness.simulation import prepare, simulate

stale_output = pytest.mark.patch("scheduler.stale-output")
kv_delivery = pytest.mark.patch("scheduler.kv-delivery")
any_release = pytest.mark.patch("scheduler.reused-id")


def preempted_in_flight(role=None):
    """Request b is preempted while its first token is on the way. Returns the step that has it."""
    driver = Driver(Setup(pool=2, transfer=role and peer.transfer(role)))
    driver.add_request("a", [1, 2, 3, 4], 2)
    request = driver.add_request("b", [5, 6, 7, 8], 3)
    step = driver.scheduler.schedule()
    assert step.num_scheduled_tokens.keys() == {"a", "b"}
    driver.scheduler.schedule()
    assert request.num_preemptions == 1
    return driver, request, step


@stale_output
def test_a_kept_output_is_delivered_and_leaves_the_counters_at_zero():
    driver, request, step = preempted_in_flight()
    assert (request.num_computed_tokens, request.num_output_placeholders) == (0, 0)
    outputs = driver.end_step(step)
    assert [len(output.new_token_ids) for output in outputs if output.request_id == "b"] == [1]
    assert (request.num_computed_tokens, request.num_output_placeholders) == (0, 0)


@stale_output
def test_a_request_does_not_resume_until_its_kept_output_is_in():
    driver, _, step = preempted_in_flight()
    driver.abort("a")
    assert driver.scheduler.schedule().num_scheduled_tokens == {}
    driver.end_step(step)
    assert driver.scheduler.schedule().num_scheduled_tokens == {"b": 5}


@stale_output
def test_a_cache_reset_drops_an_output_that_was_kept_before_it():
    driver, request, step = preempted_in_flight()
    driver.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert driver.end_step(step) == []
    assert request.num_output_tokens == 0


@any_release
def test_a_dropped_output_no_longer_counts_as_in_flight():
    """A sliding window stays behind by the tokens in flight, so a count that stuck would keep its blocks."""
    failing = peer.Transfers(peer.Load(20, sync=True, fails_on=(0,)))
    simulation = prepare(Setup(windows=(4,), token_budget=24), job("a", 24, 12, failing))
    while len(simulation.clients[0].stream) < 8:
        simulation.step()
    [request], [(_, step, _)] = simulation.scheduler.running, simulation.server.core.batch_queue
    assert simulation.peer.failed
    assert vars(request).get("num_in_flight_tokens", 1) == step.num_scheduled_tokens["a"]
    assert simulation.setup.pool - free_blocks(simulation.scheduler) <= 3


@kv_delivery
def test_a_producer_drops_stale_output():
    driver, request, step = preempted_in_flight("kv_producer")
    assert [output.request_id for output in driver.end_step(step)] == ["a"]
    assert request.num_output_tokens == 0


@any_release
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_kept_output_is_judged_on_its_new_tokens_alone(drafts):
    thinker = Job("b", (END_OF_THOUGHT, 1, 2, 3), 6, grammar=True, reasons=True)
    assert simulate(Setup(pool=4, draft_tokens=drafts), job("a", 8, 2), thinker).preemptions


@any_release
def test_steps_overlap_again_once_a_pooling_request_has_ended():
    embeddings = [job(f"e{index}", 4, None, arrives=10 + index) for index in range(4)]
    setup = Setup(pool=2, pooling=True, transfer=peer.transfer("kv_both"))
    assert simulate(setup, job("a", 4, None), *embeddings, resets=(1,)).most_in_flight == 2


@pytest.mark.patch("scheduler.queued-session")
def test_a_session_that_holds_the_pool_does_not_hang_behind_a_request_that_needs_it():
    session = job("session", 12, 2, later_chunks=((1,), (2, 3)))
    simulation = simulate(Setup(pool=6, async_scheduling=False), session, job("other", 10, 2))
    assert all(client.done for client in simulation.clients)


def tokens_computed(simulation):
    counts = []

    def count(run_step, run, batch):
        counts.append(batch.total_num_scheduled_tokens)
        return run_step(run, batch)

    with wrap(simulation.server.executor, "around_step", count):
        simulation.run()
    return sum(counts)


@pytest.mark.parametrize("mode", ["keep", "wait"])
def test_a_queued_session_keeps_its_blocks_through_a_pause(mode):
    """The hand-off keeps the paused engine stepping."""
    session = job("session", 12, 1, later_chunks=((1,),) * 4)
    leg = job("leg", 4, 1, peer.Transfers(saves=(peer.Save(ticks=(12,)),)))
    pause = Pause(3, mode, clear_cache=False, ticks=6)
    setup = Setup(async_scheduling=False)
    assert tokens_computed(prepare(setup, session, leg, pauses=(pause,))) <= 12 + 5 + 4 + 1


def test_a_queued_session_keeps_its_blocks_while_a_save_holds_those_that_it_needs():
    session = job("session", 8, 1, later_chunks=((1, 2, 3, 4),))
    leg = job("leg", 8, 1, peer.Transfers(saves=(peer.Save(ticks=(12,)),)))
    assert tokens_computed(prepare(Setup(pool=4, async_scheduling=False), session, leg)) <= 8 + 5 + 8 + 1


@pytest.mark.patch("scheduler.queued-session")
def test_a_queued_session_keeps_its_blocks_under_a_connector_that_no_test_has_run(monkeypatch):
    monkeypatch.setattr(proved, "DECLINED", set())
    sessions = (job(name, 4, 1, later_chunks=((1, 2),)) for name in "ab")
    with pytest.raises(Fault, match="never finished"):
        simulate(Setup(pool=2, async_scheduling=False, transfer=peer.transfer()), *sessions)


@any_release
def test_a_class_wrapper_that_comes_after_the_scheduler_is_built_still_runs(mocker):
    scheduler = make_scheduler(Setup())
    spy = mocker.spy(type(scheduler), "schedule")
    scheduler.schedule()
    assert spy.call_count == 1


def connector(role, cls=peer.PeerConnector):
    return cls(make_config(Setup(transfer=peer.transfer(role))), KVConnectorRole.SCHEDULER, object())


@kv_delivery
@pytest.mark.parametrize(
    ("role", "required"), [("kv_producer", True), ("kv_both", True), ("kv_consumer", False)]
)
def test_delivery_is_required_by_the_producer_role(role, required):
    assert connector(role).requires_kv_delivery is required


@kv_delivery
def test_a_connectors_own_value_wins():
    class Cache(peer.PeerConnector):
        requires_kv_delivery = False

    assert connector("kv_both", Cache).requires_kv_delivery is False
    consumer = connector("kv_consumer")
    consumer.requires_kv_delivery = True
    assert consumer.requires_kv_delivery is True


@kv_delivery
def test_best_effort_caches_and_connectors_without_a_config_require_nothing():
    cache = OffloadingConnector.__new__(OffloadingConnector)
    cache._kv_transfer_config = SimpleNamespace(is_kv_producer=True)
    assert cache.requires_kv_delivery is False
    assert peer.PeerConnector.__new__(peer.PeerConnector).requires_kv_delivery is False


@kv_delivery
@pytest.mark.parametrize(("role", "required"), [("kv_producer", True), ("kv_consumer", False)])
def test_a_multi_connector_requires_delivery_if_any_child_does(role, required):
    multi = MultiConnector.__new__(MultiConnector)
    multi._connectors = [object(), connector(role)]
    assert multi.requires_kv_delivery is required
