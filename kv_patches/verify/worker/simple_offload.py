import importlib.util

from kv_patches.verify import NotApplicable


def reproduce() -> str:
    if not importlib.util.find_spec("vllm.v1.simple_kv_offload"):
        raise NotApplicable("this build has no SimpleCPUOffloadConnector")
    from kv_patches.verify.harness.cache.simple_offload import SimpleOffloadSimulation
    from kv_patches.verify.harness.cache.simulation import CacheOptions, run_cases
    from kv_patches.verify.harness.engine import Setup
    from kv_patches.verify.harness.jobs import job
    from kv_patches.verify.harness.peer import Load, Transfers
    from kv_patches.verify.harness.simulation import Scenario

    damaged = job("a", 9, 6, Transfers(Load(8, sync=True, fails_on=(0,))))
    case = Scenario(Setup(prefix_caching=True), (damaged,)), CacheOptions(beside_peer=True)
    run_cases(SimpleOffloadSimulation, {"another connector's failed load": case})
    return "blocks whose load failed during their save did not enter the CPU cache"
