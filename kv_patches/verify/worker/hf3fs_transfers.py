import importlib.util

from kv_patches.engine.addresses import CONNECTORS
from kv_patches.verify import NotApplicable


def reproduce() -> str:
    if not importlib.util.find_spec(f"{CONNECTORS}.hf3fs"):
        raise NotApplicable("this build has no HF3FSKVConnector")
    from kv_patches.verify.harness.cache.hf3fs import HF3FSSimulation
    from kv_patches.verify.harness.cache.simulation import CacheOptions, run_cases
    from kv_patches.verify.harness.engine import Setup
    from kv_patches.verify.harness.jobs import job
    from kv_patches.verify.harness.simulation import Scenario

    first = job("a", 13, 1)
    jobs = first, job("b", 0, 2, prompt=first.prompt, arrives=8)
    case = Scenario(Setup(async_scheduling=False), jobs), CacheOptions(failing_loads=1, policy="fail")
    run_cases(HF3FSSimulation, {"a failed read": case})
    return "a request whose read from 3FS had failed ended with an error"
