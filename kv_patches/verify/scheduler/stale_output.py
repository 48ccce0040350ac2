from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.schedulers import under_the_main_patches
from kv_patches.verify.harness.simulation import Scenario, simulate_on

CASES = {
    "a preemption under pipeline parallelism": Scenario(
        Setup(pp=3, pool=3), (job("a", 4, 1), job("b", 3, 5), job("c", 2, 6))
    ),
    "a cache reset with draft tokens in flight": Scenario(
        Setup(draft_tokens=3, pool=16), (job("a", 4, 12),), resets=(2,)
    ),
    "two cache resets under pipeline parallelism": Scenario(
        Setup(pp=3, pool=16), (job("a", 4, 8),), resets=(2, 3)
    ),
}


def reproduce() -> str:
    simulate_on(under_the_main_patches(), CASES)
    return "through preemptions and cache resets, each request got the tokens that it gets alone"
