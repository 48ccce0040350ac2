"""For each store connector, the simulation of a seed, within what the installed release's connector takes."""

from dataclasses import replace
from random import Random

from tests.ut.simulation import stock_limits
from tests.ut.simulation.cache_schedules import draw
from tests.ut.simulation.stock_limits import before


def _with_outage(simulation, seed):
    """Every fourth seed loses its master, for a while or for good."""
    if seed % 4 == 1:
        random = Random(seed)
        start = random.randint(2, 20)
        simulation.outage = range(start, start + random.choice([3, 10, 10_000]))
    return simulation


def mooncake_store(seed):
    from kv_patches.verify.harness.stores.mooncake import MooncakeStoreSimulation

    has_groups = not before("0.22")
    scenario, options = draw(seed, chunks=False, hybrid=has_groups)
    return _with_outage(MooncakeStoreSimulation(scenario, options), seed)


def ascend_store(seed):
    from kv_patches.verify.harness.stores.ascend import AscendStoreSimulation

    scenario, options = draw(seed, chunks=False, hybrid=not before("0.22"))
    setup = stock_limits.within(replace(scenario.setup, npu=True))
    if setup.pp > 1 and before("0.26"):  # There a `kv_both` server's last stage sends no sampled token back.
        setup = replace(setup, async_scheduling=False)
    options = replace(options, extra=(("load_async", seed % 3 > 0),))
    return _with_outage(AscendStoreSimulation(replace(scenario, setup=setup), options), seed)
