import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness import peer
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup, free_blocks


@pytest.mark.patch("scheduler.streaming-input")
def test_blocks_that_a_session_gives_up_stay_taken_while_a_step_in_flight_writes_them():
    """A load could get them otherwise, and it is not ordered against that write."""
    driver = Driver(Setup(recurrent=True, transfer=peer.transfer()))
    session, _ = (
        driver.add_request("a", turn, 4, sampling={"stop_token_ids": [9]}, resumable=True)
        for turn in (range(10, 18), range(20, 24))
    )
    scheduler = driver.scheduler
    last_of_turn, past_it = scheduler.schedule(), scheduler.schedule()
    free = free_blocks(scheduler)
    driver.end_step(last_of_turn, sampled_token_ids=[[9]])
    assert (session.num_computed_tokens, free_blocks(scheduler)) == (0, free)
    driver.end_step(past_it)
    assert free_blocks(scheduler) == driver.setup.pool
