"""Resets of `OffloadingConnector`'s own cache while it has requests and jobs."""

from types import SimpleNamespace

import pytest

pytest.importorskip("vllm.v1.kv_offload.tiering")

from vllm.v1.kv_offload.tiering import manager as tiering

from kv_patches.runtime import state_of, wrap
from kv_patches.verify.harness.cache.offloading import ManagerRecord, OffloadingSimulation, ScriptedSpec
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import Scenario
from tests.ut.simulation.stock_limits import before

FIRST = job("a", 13, 1)


@pytest.mark.skipif(before("0.23"), reason="the simulation cannot cache these models there")
@pytest.mark.parametrize(("length", "answer", "tick"), [(37, 2, 6), (13, 24, 22), (13, 24, 26)])
def test_a_running_request_is_not_saved_again_from_blocks_that_have_left_its_window(length, answer, tick):
    setup = Setup(async_scheduling=False, windows=(None, 6), token_budget=4, pool=14)
    simulation = OffloadingSimulation(Scenario(setup, (job("a", length, answer),)), CacheOptions(ticks=(0,)))
    while simulation.tick < tick:
        simulation.step()
    simulation.cache.reset_cache()
    assert simulation.run().checked_blocks


def with_tiers(*jobs):
    """The real manager for tiers, over only its CPU tier. A save takes many steps."""

    def get_manager(inner, spec):
        region = SimpleNamespace(create_kv_memoryview=lambda: None)
        manager = tiering.TieringOffloadingManager(tiering.CPUPrimaryTierOffloadingManager(64, region))
        state_of(manager, ManagerRecord)
        return manager

    with wrap(ScriptedSpec, "get_manager", get_manager):
        setup = Setup(async_scheduling=False)
        simulation = OffloadingSimulation(Scenario(setup, jobs), CacheOptions(ticks=(9,)))
    simulation.step()
    return simulation


@pytest.mark.skipif(before("0.24") or not before("0.33"), reason="only these reset their tiers with no fence")
def test_no_lookup_reaches_the_tiers_while_a_save_from_before_the_reset_can_still_write():
    simulation, saves_under_way = with_tiers(job("a", 13, 4), job("b", 9, 1, arrives=2)), []
    simulation.step()

    def look_up(inner):
        saves_under_way.append(any(not save.done for save in dropped))
        return inner()

    dropped = list(simulation.copiers[0]._saves.queue)
    assert dropped
    assert simulation.cache.reset_cache()
    wrap(simulation.cache.connector_scheduler.manager, "lookup", look_up)
    simulation.run()
    assert set(saves_under_way) == {False}


@pytest.mark.skipif(not before("0.24"), reason="these tiers can be reset")
def test_a_reset_that_the_tiers_cannot_make_fails_and_strands_no_chunk():
    simulation = with_tiers(FIRST, job("b", 0, 2, prompt=FIRST.prompt, arrives=20))
    is_reset = simulation.cache.reset_cache()
    assert (simulation.run().loaded_blocks, is_reset) == (3, False)
