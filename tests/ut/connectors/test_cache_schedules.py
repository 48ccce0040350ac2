"""Seeded schedules through both halves of each cache connector. Each stored block is checked by its key."""

import importlib.util

import pytest

pytest.importorskip("vllm.utils.hashing")

from tests.ut.simulation import cache_schedules, caches
from tests.ut.simulation.stock_limits import before

if importlib.util.find_spec("vllm_ascend"):
    pytest.skip("these connectors are vLLM's, and need its runners", allow_module_level=True)

# From 0.36 vLLM's LMCache connector is a copy of the package's, which tests/e2e runs with the real package.
NAMES = ["offloading", *["lmcache"] * before("0.36"), *["simple_offload"] * (not before("0.19"))]


def faults(results):
    return {seed: result["fault"] for seed, result in enumerate(results) if "fault" in result}


@pytest.mark.parametrize("name", NAMES)
def test_answers_and_stored_blocks_are_right_and_nothing_hangs_or_leaks(name):
    results = [cache_schedules.outcome(vars(caches)[name](seed)) for seed in range(12)]
    assert faults(results) == {}
    assert all(sum(result[count] for result in results) for count in ("loaded", "checked", "preempted"))


def test_the_patches_mend_the_seeds_that_stock_fails_and_keep_its_hits(pytestconfig):
    if not pytestconfig.getoption("--all-selections"):
        pytest.skip("`make matrix` runs it, with --all-selections")
    results = cache_schedules.compare("caches", NAMES, 24)
    for name in NAMES:
        stock, patched = results["0"][name], results["all"][name]
        assert faults(patched) == {}, name
        quiet = [seed for seed in range(0, len(stock), 4) if seed not in faults(stock)]
        on_stock, with_patches = (sum(each[seed]["loaded"] for seed in quiet) for each in (stock, patched))
        assert with_patches >= 0.98 * on_stock, name
    assert any(faults(stock) for stock in results["0"].values())
