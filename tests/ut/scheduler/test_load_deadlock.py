from random import Random

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.runtime import wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.load_deadlock import GIVEN_UP
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers, transfer
from kv_patches.verify.harness.simulation import prepare, simulate

pytestmark = pytest.mark.patch("worker.load-deadlock")


def test_loads_run_ahead_of_an_urgent_request_that_needs_their_blocks_and_lose_nothing():
    loads = [job(name, 7, 1, Transfers(Load(7, ticks=(3,))), priority=1) for name in "ab"]
    before = GIVEN_UP.count
    simulation = simulate(Setup(pool=4, policy="priority"), *loads, job("urgent", 11, 1, arrives=1))
    assert (simulation.preemptions, GIVEN_UP.count) == (0, before)


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_more_loaded_requests_than_one_batch_all_run_in_the_same_step(policy):
    setup = Setup(
        pool=400, max_running=200, token_budget=200, policy=policy, transfer=transfer("kv_consumer")
    )
    driver = Driver(setup)
    for index in range(150):
        driver.add_request(str(index), [1] * 4, 1, Transfers(Load(3)))
    loaded = {str(index) for index in range(150) if index % 10}
    driver.run_steps(finished_recving=loaded)
    assert driver.scheduler.schedule().num_scheduled_tokens.keys() == loaded


@pytest.mark.parametrize("at_a_time", [7, 80])
def test_loads_that_end_in_any_order_run_by_priority(at_a_time):
    setup = Setup(pool=400, max_running=200, policy="priority", transfer=transfer("kv_consumer"))
    driver, priorities = Driver(setup), Random(0).sample(range(120), 120)
    for priority in priorities:
        driver.add_request(str(priority), [1] * 4, 1, Transfers(Load(3)), priority=priority)
    driver.run_steps()
    Random(1).shuffle(priorities)
    while priorities:
        loaded, priorities = priorities[:at_a_time], priorities[at_a_time:]
        driver.run_steps(finished_recving=set(map(str, loaded)))
        step = driver.scheduler.schedule()
        assert list(map(int, step.num_scheduled_tokens)) == sorted(loaded)
        assert [each.priority for each in releases.load_queue(driver.scheduler)] == sorted(priorities)
        driver.end_step(step)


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


def test_loads_wait_for_blocks_that_a_store_has_taken_its_own_references_on():
    loads = (job(name, 12, 1, Transfers(Load(8, ticks=(14,)))) for name in "ab")
    run = prepare(Setup(pool=8, async_scheduling=False), job("saved", 4, 12), *loads)
    pool, being_saved = run.scheduler.kv_cache_manager.block_pool, []

    def start_save(finish, request, block_ids):
        if request.request_id == "saved":
            being_saved.extend(pool.blocks[block] for block in block_ids[0])
            pool.touch(being_saved)
        return finish(request, block_ids)

    def end_save(build):
        if run.tick == 24:
            pool.free_blocks(being_saved)
        return build()

    wrap(run.scheduler.connector, "request_finished_all_groups", start_save)
    wrap(run.scheduler.connector, "build_connector_meta", end_save)
    assert run.run().loaded == {"a": 8, "b": 8}
