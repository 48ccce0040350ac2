"""Late and repeated legs, and peers that freeze, restart or are cut off, in seeded orders."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("vllm.utils.hashing")

from tests.ut.nixl import schedules
from tests.ut.nixl.schedules import HUNG, RIGHT, WRONG


@pytest.fixture(scope="module")
def runs(pytestconfig):
    """For each seed, on stock and patched."""
    seeds = 24 if pytestconfig.getoption("--all-selections") else 5
    command = [sys.executable, "-m", schedules.__name__, str(seeds)]
    done = subprocess.run(command, env={**os.environ, "KV_PATCHES": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return list(zip(*json.loads(done.stdout.partition(schedules.MARK)[2].splitlines()[0]), strict=True))


def faults(run):
    return [outcome for outcome, _ in run["legs"] if outcome in (WRONG, HUNG)] or run["fault"]


def test_each_answer_is_right_or_an_error_also_when_asked_again_and_every_pool_drains(runs):
    assert {seed: faults(patched) for seed, (_, patched) in enumerate(runs) if faults(patched)} == {}
    assert any(faults(stock) for stock, _ in runs)


def test_a_leg_that_stock_serves_is_served(runs):
    served = [
        (seed, ours)
        for seed, (stock, patched) in enumerate(runs)
        for (theirs, _), (ours, is_disturbed) in zip(stock["legs"], patched["legs"], strict=False)
        if theirs == RIGHT and not is_disturbed and ours != schedules.LEFT
    ]
    assert len(served) > len(runs)
    assert [seed for seed, ours in served if ours != RIGHT] == []
