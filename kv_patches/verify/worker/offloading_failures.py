from kv_patches.verify.harness.cache.offloading import OffloadingSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions, run_cases
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Scenario


def reproduce() -> str:
    # Up to 0.20 a request's blocks are offered when it has ended, and only a busy engine hears of that.
    setup, first, busy = Setup(async_scheduling=False), job("a", 9, 1), job("busy", 1, 8)
    again = job("b", 0, 2, prompt=first.prompt, arrives=6)
    damaged = job("a", 9, 6, Transfers(Load(8, sync=True, fails_on=(0,))))
    cases = {
        "a failed load": (Scenario(setup, (first, busy, again)), CacheOptions(failing_loads=1)),
        "another connector's failed load": (Scenario(setup, (damaged,)), CacheOptions(beside_peer=True)),
    }
    if not run_cases(OffloadingSimulation, cases)[0].failed_copies:
        raise RuntimeError("no load was tried")
    return "the prompt of a failed load was computed again, and none of its blocks was offloaded"
