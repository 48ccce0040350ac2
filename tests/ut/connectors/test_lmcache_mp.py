"""vLLM's own `LMCacheMPConnector` in the cases that a seed rarely draws. `run` checks keys and locks."""

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness.cache.lmcache import LMCacheSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Scenario

pytestmark = pytest.mark.patch("worker.lmcache-mp")

FIRST = job("a", 13, 1)


def run(*jobs, seed=0, **options):
    return LMCacheSimulation(Scenario(Setup(), jobs, seed=seed), CacheOptions(**options)).run()


@pytest.mark.parametrize("fails_on", [(), (0,)])
def test_blocks_from_another_connectors_synchronous_load_are_saved_once_they_are_right(fails_on):
    loaded = job("a", 13, 4, Transfers(Load(8, sync=True, fails_on=fails_on)))
    assert run(loaded, beside_peer=True).checked_blocks >= 2


def test_a_client_that_leaves_during_its_lookup_leaves_no_chunk_locked():
    left = job("b", 0, 2, prompt=FIRST.prompt, arrives=8, aborts=9)
    assert 0 in {run(FIRST, left, seed=seed).loaded_blocks for seed in range(4)}


def test_a_request_for_prompt_logprobs_loads_nothing():
    assert not run(FIRST, job("b", 0, 2, prompt=FIRST.prompt, arrives=8, prompt_logprobs=True)).loaded_blocks
