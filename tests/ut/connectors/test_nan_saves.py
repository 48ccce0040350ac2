"""No cache stores a NaN, and each stores and loads sound KV as it does when nothing is counted."""

import contextlib
import importlib
import importlib.util
from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

import torch

from kv_patches.connectors.lmcache import nan_saves
from kv_patches.transfer.stores import last_layers
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import Job, job
from kv_patches.verify.harness.nans import overflow_after, run_failing
from kv_patches.verify.harness.simulation import Scenario
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("worker.nan-logits")
TEXT = tuple(range(10, 50))
CACHES = {
    "cache.offloading:OffloadingSimulation": True,
    "cache.simple_offload:SimpleOffloadSimulation": not before("0.19"),
    "cache.lmcache:LMCacheSimulation": before("0.36"),
    "cache.hf3fs:HF3FSSimulation": not before("0.20"),
    "stores.mooncake:MooncakeStoreSimulation": not before("0.21"),
}
if importlib.util.find_spec("vllm_ascend"):
    CACHES = {"stores.ascend:AscendStoreSimulation": True}
with_each_cache = pytest.mark.parametrize("cache", [name for name in CACHES if CACHES[name]])


def prepare(cache, *jobs, resets=(), **setup):
    module, name = cache.split(":")
    kind = vars(importlib.import_module(f"kv_patches.verify.harness.{module}"))[name]
    return kind(Scenario(Setup(prefix_caching=True, **setup), jobs, resets), CacheOptions())


@with_each_cache
@pytest.mark.parametrize(
    "setup",
    [{"async_scheduling": False}, {"token_budget": 8}, {"v2_runner": True, "draft_tokens": 2}],
    ids=["in order", "in chunks", "with drafts on V2"],
)
def test_no_nan_is_stored(cache, setup):
    """The simulation compares each stored block with its key."""
    jobs = Job("a", TEXT[:21], 1), job("b", 13, 3)
    with overflow_after(TEXT[:10]):
        if "ascend" in cache:  # Its V1 runner counts no NaNs, so the request gets its nonsense.
            simulation = prepare(cache, *jobs, **setup | {"v2_runner": False})
            simulation.clients[0].complaint = lambda: None
            simulation.run()
        else:
            simulation = run_failing(prepare(cache, *jobs, **setup), "a")
    assert simulation.checked_blocks >= 3


@with_each_cache
def test_sound_kv_is_stored_and_loaded_although_unused_slots_hold_nans(cache):
    def counts(is_counted):
        jobs = Job("a", TEXT[:14], 4), Job("b", TEXT[:19], 2, arrives=16)
        with overflow_after() if is_counted else contextlib.nullcontext():
            simulation = prepare(cache, *jobs, resets=(15,))
            for _, layer in simulation.peer.layers[0] if is_counted else ():
                layer.cache[:] = float("nan")
            simulation.run()
        return simulation.checked_blocks, simulation.loaded_blocks

    assert counts(True) == counts(False)
    assert all(counts(False))


@pytest.mark.parametrize(("blocks_with_nan", "skipped"), [({5}, 8), ({6}, 0)])
def test_lmcache_in_process_skips_the_tokens_of_a_save_with_a_nan(blocks_with_nan, skipped):
    slots = torch.tensor([12, 13, 14, 15, 20, 21, 22, 23])
    save = SimpleNamespace(
        token_ids=TEXT[:8], slot_mapping=slots, save_spec=SimpleNamespace(skip_leading_tokens=0)
    )
    connector = mock.Mock(_connector_metadata=SimpleNamespace(requests=[save]))
    connector._vllm_config.cache_config.block_size = 4
    nan_saves.in_process(connector, lambda tables, tokens: not blocks_with_nan.isdisjoint(tables[0]))
    assert save.save_spec.skip_leading_tokens == skipped


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_row_of_nans_is_found_in_fp8_bytes(dtype):
    values = torch.linspace(-448, 448, 3 * 4 * 8).view(3, 1, 1, 4, 8)
    values[1, 0, 0, 2] = float("nan")
    stored = values.to(dtype).view(torch.uint8)
    assert [bool(last_layers._has_nan(stored, torch.tensor([at]))) for at in range(3)] == [False, True, False]
