"""Seeded schedules through the installed engine's store connector, on stock and with every patch."""

import importlib.util

import pytest

from kv_patches.verify.harness.stores.mooncake import IS_REGISTERED
from tests.ut.simulation.cache_schedules import compare

IS_ASCEND = importlib.util.find_spec("vllm_ascend") is not None
pytestmark = pytest.mark.skipif(
    not (IS_ASCEND or IS_REGISTERED) or importlib.util.find_spec("vllm_omni") is not None,
    reason="this engine has no store connector of its own",
)


@pytest.fixture(scope="module")
def results(pytestconfig):
    seeds = 40 if pytestconfig.getoption("--all-selections") else 12
    name = "ascend_store" if IS_ASCEND else "mooncake_store"
    return {selection: runs[name] for selection, runs in compare("stores", [name], seeds).items()}


def test_every_answer_and_every_stored_block_is_right_and_nothing_leaks(results):
    assert {seed: run["fault"] for seed, run in enumerate(results["all"]) if "fault" in run} == {}
    for count in ("loaded", "checked", "preempted"):
        assert sum(run[count] for run in results["all"])


def test_with_room_for_all_the_store_gives_as_much_as_on_stock(results):
    """Other models get one block less for a prompt that is stored whole, which stock can answer wrongly."""
    pairs = zip(results["0"][::4], results["all"][::4], strict=True)
    quiet = [pair for pair in pairs if pair[0].get("full_attention")]
    stock, patched = (sum(run["loaded"] for run in runs) for runs in zip(*quiet, strict=True))
    assert patched >= 0.98 * stock > 0
