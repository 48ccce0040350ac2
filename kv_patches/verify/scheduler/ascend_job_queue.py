from kv_patches.verify import NotApplicable
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.schedulers import variants
from kv_patches.verify.harness.simulation import simulate


def reproduce() -> str:
    if "vllm-ascend batch-job-aware" not in variants():
        raise NotApplicable("this vllm-ascend has no batch-job-aware scheduler")
    setup = variants()["vllm-ascend batch-job-aware"](Setup(pool=4, async_scheduling=False))
    simulate(setup, job("a", 5, 3), job("b", 12, 1, arrives=1, aborts=2), job("c", 4, 1, arrives=4))
    return "a request that was aborted at the head of the queue was not scheduled"
