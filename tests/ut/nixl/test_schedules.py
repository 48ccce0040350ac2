"""Late and repeated legs, pauses, and peers and connections that fail in many ways, in seeded orders."""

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
    return [leg for leg in run["legs"] if leg["outcome"] in (WRONG, HUNG)] or run["fault"]


def test_each_answer_is_right_or_an_error_also_when_asked_again_and_every_pool_drains(runs):
    assert {seed: faults(patched) for seed, (_, patched) in enumerate(runs) if faults(patched)} == {}
    assert any(faults(stock) for stock, _ in runs)


def test_a_leg_that_stock_serves_is_served_and_loads_as_many_tokens(runs):
    compared = [
        (seed, theirs, ours)
        for seed, (stock, patched) in enumerate(runs)
        for theirs, ours in zip(stock["legs"], patched["legs"], strict=False)
        if theirs["outcome"] == RIGHT and not ours["excuse"] and ours["outcome"] != schedules.LEFT
    ]
    assert sum(bool(theirs["loaded"]) for _, theirs, _ in compared) > len(runs)
    assert [
        (seed, theirs, ours)
        for seed, theirs, ours in compared
        if ours["outcome"] != RIGHT or ours["loaded"] < theirs["loaded"]
    ] == []
