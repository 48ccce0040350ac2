import importlib.util

from kv_patches.runtime.build import Build
from kv_patches.scheduler.ascend.releases import PROFILING_CHUNK_MODULE as MODULE
from kv_patches.scheduler.releases import FREES_AT_ONCE
from kv_patches.verify import NotApplicable
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.schedulers import variants
from kv_patches.verify.harness.simulation import simulate_after
from kv_patches.verify.worker.deferred_free import JOBS


def reproduce() -> str:
    if importlib.util.find_spec(MODULE) is None:
        raise NotApplicable("this vllm-ascend has no profiling-chunk scheduler")
    if FREES_AT_ONCE.holds(Build.installed()):
        raise NotApplicable("worker.deferred-free covers this scheduler here")
    simulate_after("an abort in mid-step", variants()["vllm-ascend profiling-chunk"](Setup(pool=3)), *JOBS)
    return "a load got an aborted request's blocks only after the step that wrote to them"
