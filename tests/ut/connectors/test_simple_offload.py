"""`SimpleCPUOffloadConnector` in the cases that a seed rarely draws."""

import pytest

pytest.importorskip("vllm.v1.simple_kv_offload")

from kv_patches.verify.harness.cache.simple_offload import SimpleOffloadSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import Scenario


def test_lazy_saves_to_a_cache_that_is_smaller_than_the_pool_let_the_engine_go_idle():
    jobs = job("a", 25, 1), job("b", 25, 1), job("c", 9, 2)
    scenario = Scenario(Setup(pool=14, prefix_caching=True, token_budget=8), jobs)
    run = SimpleOffloadSimulation(scenario, CacheOptions(blocks=4, extra=(("lazy_offload", True),))).run()
    assert run.checked_blocks
    assert not run.server.has_work


def test_lazy_saves_do_not_keep_a_waiting_request_from_the_blocks_that_it_needs():
    jobs = job("a", 11, 8, arrives=4), job("b", 20, 1, arrives=17), job("c", 22, 4, arrives=21)
    scenario = Scenario(Setup(pool=14, pp=2, prefix_caching=True, windows=(None, 6)), jobs, resets=(8, 9))
    run = SimpleOffloadSimulation(scenario, CacheOptions(blocks=8, extra=(("lazy_offload", True),))).run()
    assert run.checked_blocks
