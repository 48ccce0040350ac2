"""`OffloadingConnector` on models with a window or a recurrent state. `run` checks each stored block."""

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.runtime import wrap
from kv_patches.transfer import cache_hits
from kv_patches.verify.harness.cache.offloading import OffloadingSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Scenario
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.skipif(before("0.23"), reason="the simulation cannot cache these models there")


@pytest.mark.parametrize("loaded", [8, 12, 16, 20])
def test_a_chunk_is_not_saved_without_a_block_of_its_window(loaded):
    """A request that starts from another connector's load never has the blocks before its window."""
    setup, asked = Setup(async_scheduling=False, windows=(None, 6)), job("a", 25, 2, Transfers(Load(loaded)))
    run = OffloadingSimulation(Scenario(setup, (asked,)), CacheOptions(chunk=2, beside_peer=True)).run()
    assert run.checked_blocks


@pytest.mark.parametrize("recurrent", [True, False])
def test_the_rule_for_schedulers_that_cannot_load_a_recurrent_state_declines_only_its_hits(recurrent):
    first = job("a", 13, 1)
    setup = Setup(async_scheduling=False, recurrent=recurrent, prefix_caching=True)
    scenario = Scenario(setup, (first, job("b", 0, 2, prompt=first.prompt, arrives=8)), resets=(7,))
    run, declined = OffloadingSimulation(scenario, CacheOptions()), cache_hits.DECLINED.count
    # The row lands by itself only up to 0.22.
    if rule := cache_hits._no_hits(run.cache, run.scheduler):
        wrap(run.cache, "get_num_new_matched_tokens", rule.match)
    assert bool(run.run().loaded_blocks) != recurrent
    assert cache_hits.DECLINED.count == declined + recurrent
