"""What `MooncakeStoreConnector` is asked, and what becomes of a lookup that it does not answer."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm.utils.hashing")

import zmq

from kv_patches.transfer.stores import lookups
from kv_patches.verify.harness.jobs import Job
from kv_patches.verify.harness.stores import mooncake
from kv_patches.verify.harness.stores.cases import FIRST, IN_ORDER, TEXT, prepare
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.skipif(not mooncake.IS_REGISTERED, reason="this release has no store connector")


@pytest.mark.skipif(before("0.22"), reason="this release's store has one cache group")
def test_a_whole_hit_asks_for_no_block_of_a_window_that_the_store_has_evicted():
    setup, stored = replace(IN_ORDER, windows=(None, 6)), Job("a", TEXT[:16], 1)
    values = prepare(mooncake.MooncakeStoreSimulation, setup, stored).run().store.values
    loaded = 0
    for evicted in values:
        again = prepare(mooncake.MooncakeStoreSimulation, setup, replace(stored, name="b"), policy="fail")
        again.store.values = {key: value for key, value in values.items() if key != evicted}
        assert not again.run().errors, evicted
        loaded += again.loaded_blocks
    assert loaded


@pytest.fixture
def frozen():
    """A store that has `FIRST`, and has stopped answering."""
    if not before("0.34"):
        pytest.skip("the connector bounds its own lookups")
    extra = (("lookup_timeout_s", 60),)
    with prepare(mooncake.MooncakeStoreSimulation, IN_ORDER, FIRST, extra=extra) as simulation:
        simulation.run()
        socket = simulation.cache.connector_scheduler.client.socket
        # A scheduler that waits for the store then raises, and does not hang the test.
        socket.setsockopt(zmq.RCVTIMEO, 1000)
        socket._seconds = 0.01
        simulation.store.thawed.clear()
        yield simulation, socket
        simulation.store.thawed.set()


def test_no_request_waits_for_the_answer_that_an_earlier_lookup_is_owed(frozen):
    simulation, _ = frozen
    unanswered = lookups.UNANSWERED.count
    for name in "abc":
        simulation.serve([Job(name, TEXT[:7], 1)])
    assert (simulation.loaded_blocks, lookups.UNANSWERED.count) == (0, unanswered + 3)


@pytest.mark.parametrize(("timeouts", "loaded"), [(2, 2), (3, 0)])
def test_after_three_late_answers_the_store_is_left_alone_for_a_while(frozen, monkeypatch, timeouts, loaded):
    simulation, socket = frozen
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(lookups, "time", clock)
    for number in range(timeouts):
        simulation.store.thawed.clear()
        simulation.serve([Job(f"late{number}", TEXT[:7], 1)])
        simulation.store.thawed.set()
        assert socket.poll(60_000)
    socket._seconds = 60
    assert simulation.serve([Job("at once", TEXT[:10], 1)]).loaded_blocks == loaded
    clock.now += lookups.PAUSE_SECONDS
    assert simulation.serve([Job("later", TEXT[:10], 1)]).loaded_blocks == loaded + 2
