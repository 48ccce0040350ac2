import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.scheduler.load_deadlock import GIVEN_UP
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import simulate

pytestmark = pytest.mark.patch("worker.load-deadlock")


def test_loads_run_ahead_of_an_urgent_request_that_needs_their_blocks_and_lose_nothing():
    loads = [job(name, 7, 1, Transfers(Load(7, ticks=(3,))), priority=1) for name in "ab"]
    before = GIVEN_UP.count
    simulation = simulate(Setup(pool=4, policy="priority"), *loads, job("urgent", 11, 1, arrives=1))
    assert (simulation.preemptions, GIVEN_UP.count) == (0, before)


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_failed_loads_that_hold_the_pool_all_end(policy):
    load = Load(7, fails_on=(0,), again=True, heals=True)
    simulate(Setup(pool=6, policy=policy), *(job(name, 15, 2, Transfers(load)) for name in "abc"))


def test_loads_that_only_half_fit_do_not_preempt_each_other_for_ever():
    setup = Setup(pool=9, long_prefill_threshold=4, async_scheduling=False)
    assert (
        simulate(setup, *(job(name, 31, 1, Transfers(Load(16, again=True))) for name in "ab")).preemptions
        == 0
    )


def test_loads_that_leave_no_room_for_lookahead_slots_all_end():
    before = GIVEN_UP.count
    run = simulate(Setup(pool=4, draft_tokens=2), *(job(name, 8, 1, Transfers(Load(8))) for name in "ab"))
    # The newest releases keep room for the slots, and so start one load at a time.
    assert GIVEN_UP.count == before + (not hasattr(run.scheduler, "_spec_decode_step_blocks"))
