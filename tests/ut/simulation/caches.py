"""For each cache connector, the simulation of a seed, within what the installed release's connector takes."""

from dataclasses import replace

from tests.ut.simulation.cache_schedules import draw
from tests.ut.simulation.stock_limits import before


def offloading(seed):
    from kv_patches.verify.harness.cache.offloading import OffloadingSimulation

    scenario, options = draw(seed, hybrid=not before("0.21"))
    if before("0.21"):  # A worker cannot report a failed save.
        options = replace(options, failing_saves=0)
    elif seed % 3 == 1 and before("0.36"):
        reused = (
            replace(job, request_id="reused") if index % 2 else job for index, job in enumerate(scenario.jobs)
        )
        scenario = replace(scenario, jobs=tuple(reused))
    extra = (("offload_prompt_only", seed % 3 == 0),)
    if seed % 2 and not before("0.33"):
        extra += (("sync_load_budget_bytes", 1 << 20),)
    options = replace(options, extra=extra)
    return OffloadingSimulation(scenario, options)


def simple_offload(seed):
    from kv_patches.verify.harness.cache.simple_offload import SimpleOffloadSimulation

    scenario, options = draw(seed, hybrid=not before("0.21"), windows=False, chunks=False, failures=False)
    scenario = replace(scenario, setup=replace(scenario.setup, prefix_caching=True))
    return SimpleOffloadSimulation(scenario, replace(options, extra=(("lazy_offload", seed % 3 == 0),)))


def lmcache(seed):
    from kv_patches.verify.harness.cache.lmcache import LMCacheSimulation

    return LMCacheSimulation(*draw(seed, hybrid=False))
