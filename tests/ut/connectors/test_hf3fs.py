"""`HF3FSKVConnector`. `run` checks every answer, and each stored block against its key."""

import pytest

pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.hf3fs")

from kv_patches.verify.harness.cache.hf3fs import HF3FSSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import Scenario

pytestmark = pytest.mark.patch("worker.hf3fs-transfers")

FIRST = job("a", 13, 1)
AGAIN = job("b", 0, 2, prompt=FIRST.prompt, arrives=8)


def run(*jobs, pool=16, is_async=False, **options):
    setup = Setup(async_scheduling=is_async, pool=pool)
    return HF3FSSimulation(Scenario(setup, jobs), CacheOptions(**options)).run()


def test_a_stored_prompt_is_loaded():
    assert run(FIRST, AGAIN).loaded_blocks == 3


def test_a_failed_read_fails_its_request_under_that_policy():
    assert run(FIRST, AGAIN, failing_loads=1, policy="fail").errors == {"b"}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("ticks", [0, 6], ids=["quick saves", "slow saves"])
def test_a_request_that_is_preempted_and_resumes_stores_only_its_own_kv(ticks, is_async):
    done = run(job("a", 3, 12), job("b", 8, 9), pool=5, is_async=is_async, ticks=(ticks,))
    assert done.preemptions
    assert done.checked_blocks
