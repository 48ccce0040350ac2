import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.scheduler.deferred_frees import REUSED
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup, free_blocks
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import prepare, simulate

pytestmark = pytest.mark.patch("worker.block-ownership")


@pytest.mark.parametrize("pp", [1, 4])
def test_no_load_gets_the_blocks_of_a_request_that_stopped_with_a_step_in_flight(pp):
    stops = job("a", 9, 4, stops=tuple(range(100)))
    simulate(Setup(pool=3, pp=pp), stops, job("b", 11, 1, Transfers(Load(11))))


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("pp", [1, 4])
def test_one_missing_block_costs_one_preemption(policy, pp):
    jobs = [job(f"r{index}", 5 if index else 8, 3, priority=index) for index in range(8)]
    setup = Setup(pool=16, pp=pp, policy=policy, transfer=peer.transfer(role="kv_consumer"))
    assert simulate(setup, *jobs).preemptions == 1


def test_steps_overlap_in_a_pool_that_is_just_large_enough():
    before = REUSED.count
    simulation = simulate(Setup(pool=8, transfer=peer.transfer()), job("a", 5, 12), job("b", 7, 10))
    assert (simulation.most_in_flight, REUSED.count) == (2, before)


@pytest.mark.patch("worker.deferred-free")
def test_a_request_with_no_step_in_flight_is_freed_at_once():
    simulation = prepare(Setup(pool=8, transfer=peer.transfer()), job("short", 7, 1), job("long", 5, 9))
    while not simulation.clients[0].done:
        simulation.step()
    assert free_blocks(simulation.scheduler) == 6


@pytest.mark.patch("worker.deferred-free")
def test_a_cache_reset_succeeds_and_the_blocks_in_flight_stay_taken():
    simulation = prepare(Setup(pool=8, prefix_caching=True, transfer=peer.transfer()), job("a", 7, 4))
    simulation.step()
    assert simulation.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert free_blocks(simulation.scheduler) == 6
