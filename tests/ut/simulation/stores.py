"""For each store connector, the simulation of a seed, within what the installed release's connector takes."""

import os
from dataclasses import replace
from random import Random

from tests.ut.simulation import stock_limits
from tests.ut.simulation.cache_schedules import draw
from tests.ut.simulation.stock_limits import before


def _draw(seed):
    scenario, options = draw(seed, chunks=False, hybrid=not before("0.22"))
    if seed % 2 == 0 and not scenario.setup.recurrent:  # Then every hit comes from the store.
        scenario = replace(scenario, setup=replace(scenario.setup, prefix_caching=False))
    if not before("0.34"):  # PP stages exchange their keys at start-up, and the simulation's take turns.
        scenario = replace(scenario, setup=replace(scenario.setup, pp=1))
    if seed % 3 == 1 and not options.beside_peer:
        options = replace(options, role="kv_producer")
    return scenario, options


def _prepared(simulation, seed):
    """Every fourth seed loses its master, for a while or for good."""
    if seed % 4 == 1:
        random = Random(seed)
        start = random.randint(2, 20)
        simulation.outage = range(start, start + random.choice([3, 10, 10_000]))
    # Stock vllm-ascend remembers every request, which would leave no run to compare hits with.
    simulation.must_forget = os.environ["KV_PATCHES"] != "0"
    return simulation


def mooncake_store(seed):
    from kv_patches.verify.harness.stores.mooncake import MooncakeStoreSimulation

    return _prepared(MooncakeStoreSimulation(*_draw(seed)), seed)


def ascend_store(seed):
    from kv_patches.verify.harness.stores.ascend import AscendStoreSimulation

    scenario, options = _draw(seed)
    setup = stock_limits.within(replace(scenario.setup, npu=True))
    # A server that counts as a producer sends no sampled token back to its earlier stages.
    if setup.pp > 1 and (before("0.26") or options.role == "kv_producer"):
        setup = replace(setup, async_scheduling=False)
    options = replace(options, extra=(("load_async", seed % 8 in (0, 1, 3, 6)),))
    return _prepared(AscendStoreSimulation(replace(scenario, setup=setup), options), seed)
