"""The simulated server does what the schedules count on, and its checks can fail."""

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.runtime import wrap
from kv_patches.verify import Fault
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import Sampling, job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.server.loop import Pause
from kv_patches.verify.harness.simulation import prepare, simulate

LOADED = job("a", 9, 3, Transfers(Load(8, ticks=(0,))))


def zeroing_what_it_loads(late_writes):
    """The step that starts the load first zeroes the cache, as a hybrid model's does its new blocks."""
    simulation = prepare(Setup(late_writes=late_writes), LOADED)
    [rank] = simulation.server.executor.stages

    def execute(inner, batch):
        if any(load.started is None for load in simulation.peer.open):
            rank.model.stack[0].cache[:] = 0
        return inner(batch)

    wrap(rank, "execute_model", execute)
    return simulation


def test_a_late_write_lands_on_top_of_a_load():
    assert zeroing_what_it_loads(late_writes=False).run().loaded == {"a": 8}
    with pytest.raises(Fault, match="got the tokens"):
        zeroing_what_it_loads(late_writes=True).run()


def test_a_load_that_is_declined_does_not_count_as_loaded():
    simulation = prepare(Setup(), LOADED)
    simulation.scheduler.connector.get_num_new_matched_tokens = lambda request, computed: (0, False)
    assert simulation.run().loaded == {"a": 0}


def test_each_sample_has_a_stream_of_its_own():
    run = simulate(Setup(), job("a", 5, 6, sampling=Sampling(3, n=3)))
    assert len({tuple(client.stream) for client in run.clients}) == 3


@pytest.mark.parametrize(("mode", "ends"), [("keep", False), ("wait", True), ("abort", True)])
@pytest.mark.parametrize("dp", [False, True])
def test_only_a_pause_that_keeps_a_request_leaves_it_unfinished(mode, ends, dp):
    simulation = prepare(Setup(dp=dp), job("a", 5, 8), pauses=(Pause(2, mode, clear_cache=False, ticks=12),))
    for _ in range(14):
        simulation.step()
    [client] = simulation.clients
    assert (simulation.server.is_paused, client.done, client.cut_short) == (True, ends, mode == "abort")
    simulation.run()


def test_an_idle_dp_rank_runs_dummy_steps_until_another_ranks_wave_ends():
    simulation = prepare(Setup(dp=True), waves=(0,))
    simulation.step()
    simulation.run()
    assert simulation.server.executor.forwards == simulation.tick > 5
    assert simulation.server.core.current_wave == 1


def test_a_dp_rank_that_skips_a_dummy_step_is_caught():
    simulation = prepare(Setup(dp=True), waves=(0,))
    simulation.server.core.execute_dummy_batch = lambda: None
    with pytest.raises(Fault, match="0 forward passes"):
        simulation.step()
