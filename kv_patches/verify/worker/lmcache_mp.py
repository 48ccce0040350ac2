from dataclasses import replace

from kv_patches.connectors.lmcache.releases import IS_THE_PACKAGES
from kv_patches.runtime.build import Build
from kv_patches.verify import NotApplicable
from kv_patches.verify.harness.cache.lmcache import LMCacheSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions, run_cases
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Scenario


def reproduce() -> str:
    if IS_THE_PACKAGES.holds(Build.installed()):
        raise NotApplicable("its connector is a copy of the lmcache package's, and needs that package")
    setup, first = Setup(async_scheduling=False), job("a", 9, 1)
    loaded = job("b", 0, 2, Transfers(Load(8)), prompt=first.prompt, arrives=6)
    cases = {
        "a preemption during a save": (
            Scenario(replace(setup, pool=4), (job("a", 3, 12), job("b", 8, 4))),
            CacheOptions(ticks=(8,)),
        ),
        "another connector loaded a hit": (Scenario(setup, (first, loaded)), CacheOptions(beside_peer=True)),
    }
    run_cases(LMCacheSimulation, cases)
    return "a request was preempted during its save, each key has its own KV, and no chunk stays locked"
