"""A synchronous load that is reported as failed only after the step that admitted its request."""

import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.v1.outputs import KVConnectorOutput

from kv_patches.verify.harness import peer
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup, make_request
from kv_patches.verify.harness.peer import Load, Transfers

pytestmark = pytest.mark.patch("worker.failed-loads")

PROMPT = list(range(10, 42))


@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize("windows", [(None,), (None, 64)], ids=["one group", "two groups"])
def test_a_running_request_does_not_go_on_from_a_bad_block_or_leave_what_follows_it_cached(policy, windows):
    transfer = peer.transfer(policy=policy)
    driver = Driver(
        Setup(async_scheduling=False, prefix_caching=True, token_budget=4, windows=windows, transfer=transfer)
    )
    scheduler, cache = driver.scheduler, driver.scheduler.kv_cache_manager
    request = driver.add_request("a", PROMPT, 4, Transfers(Load(16, sync=True)))
    driver.end_step(scheduler.schedule(), sampled_token_ids=[[]])
    blocks = cache.get_block_ids("a")[0]

    report = KVConnectorOutput(invalid_block_ids={blocks[2]})
    driver.end_step(scheduler.schedule(), report, sampled_token_ids=[[]])
    assert [block for block in blocks[4:] if cache.block_pool.blocks[block].block_hash] == []
    assert cache.get_computed_blocks(make_request(driver.setup, "b", PROMPT, 1))[1] <= 8
    if policy == "fail":
        assert request.status.name == "FINISHED_ERROR"
    else:
        scheduled = scheduler.schedule().num_scheduled_tokens.get("a", 0)
        assert not request.is_finished()
        assert request.num_computed_tokens - scheduled <= 8
