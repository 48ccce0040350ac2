import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.mooncake")

from tests.ut.connectors import mooncake_schedules

pytestmark = pytest.mark.patch("worker.mooncake-pulls")


@pytest.fixture(scope="module")
def outcomes(pytestconfig):
    seeds = 24 if pytestconfig.getoption("--all-selections") else 6
    return [mooncake_schedules.outcome(seed) for seed in range(seeds)]


def legs(outcomes, *results):
    return {
        (seed, name)
        for seed, each in enumerate(outcomes)
        for name, result in each["legs"].items()
        if result in results
    }


def test_no_request_gets_wrong_kv_or_waits_for_ever_and_every_pool_drains(outcomes):
    assert legs(outcomes, "WRONG", "WAITS") == set()
    assert {seed: each["fault"] for seed, each in enumerate(outcomes) if each["fault"]} == {}


def test_a_healthy_request_is_served_whatever_the_others_do(outcomes):
    failed = {(seed, name) for seed, name in legs(outcomes, "ERROR") if name.startswith("healthy")}
    assert {(seed, name) for seed, name in failed if not outcomes[seed]["restarts"]} == set()
    assert len(legs(outcomes, "RIGHT")) > 3 * len(outcomes)


def test_what_stock_serves_is_served(outcomes, pytestconfig):
    if not pytestconfig.getoption("--all-selections"):
        pytest.skip("it imports the engine again, so it runs with --all-selections")
    command = [sys.executable, "-m", mooncake_schedules.__name__, str(len(outcomes))]
    done = subprocess.run(command, env={**os.environ, "KV_PATCHES": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    stock = json.loads(done.stdout.partition(mooncake_schedules.MARK)[2].splitlines()[0])
    assert legs(stock, "RIGHT") - legs(outcomes, "RIGHT", "ABORTED") == set()
    assert any(each["fault"] for each in stock)
