import json
import os
import subprocess
import sys
from collections import Counter

import pytest

pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.mooncake")

from tests.ut.connectors import mooncake_schedules

pytestmark = pytest.mark.patch("worker.mooncake-pulls")


@pytest.fixture(scope="module")
def both(pytestconfig):
    """What each seed gives on stock, and with the patches."""
    seeds = len(mooncake_schedules.MISHAPS) * (5 if pytestconfig.getoption("--all-selections") else 1)
    command = [sys.executable, "-m", mooncake_schedules.__name__, str(seeds)]
    done = subprocess.run(command, env={**os.environ, "KV_PATCHES": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    stock = json.loads(done.stdout.partition(mooncake_schedules.MARK)[2].splitlines()[0])
    return stock, [mooncake_schedules.outcome(seed) for seed in range(seeds)]


@pytest.fixture
def outcomes(both):
    return both[1]


def legs(outcomes, *results):
    return {
        (seed, name)
        for seed, each in enumerate(outcomes)
        for name, result in each["legs"].items()
        if result in results
    }


def test_no_request_gets_wrong_kv_or_waits_for_ever_and_every_pool_drains(outcomes):
    assert legs(outcomes, "WRONG", "WAITS") == set()
    assert {seed for seed, each in enumerate(outcomes) if each["bystanders"] != ["RIGHT"]} == set()
    assert {seed: each["fault"] for seed, each in enumerate(outcomes) if each["fault"]} == {}


def test_a_healthy_request_is_served_whatever_the_others_do(outcomes):
    failed = {(seed, name) for seed, name in legs(outcomes, "ERROR") if name.startswith("healthy")}
    assert {
        (seed, name) for seed, name in failed if outcomes[seed]["mishap"] in mooncake_schedules.HARMLESS
    } == set()
    assert len(legs(outcomes, "RIGHT")) > 3 * len(outcomes)


def served(outcomes):
    """By transfer id, since a prefill server's KV goes to either of two decode legs that ask for it."""
    totals = Counter()
    for seed, name in legs(outcomes, "RIGHT"):
        # Stock 0.18 serves KV past its timeout only by luck: while it is idle, it frees nothing.
        if "after the timeout" not in name:
            transfer_id = name.removesuffix(" again")
            totals["answers", seed, transfer_id] += 1
            totals["loaded tokens", seed, transfer_id] += outcomes[seed]["loaded"][name]
    return totals


def test_what_stock_loads_rightly_is_loaded(both):
    stock, patched = both
    assert served(stock) - served(patched) == {}
    assert served(stock).total() > 10 * len(stock)
    assert any(each["fault"] for each in stock)
