from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.schedulers import has_upstream_fix, under_the_main_patches
from kv_patches.verify.harness.simulation import Scenario, simulate_on

# With upstream's fix, what the V1 runner still gets wrong here is for scheduler.runner-state.
_V2 = has_upstream_fix()
CASES = {
    "a preemption under pipeline parallelism": Scenario(
        Setup(pp=3, pool=3, v2_runner=_V2), (job("a", 4, 1), job("b", 3, 5), job("c", 2, 6))
    ),
    "a cache reset with draft tokens in flight": Scenario(
        Setup(draft_tokens=3, pool=16), (job("a", 4, 12),), resets=(2,)
    ),
    "two cache resets under pipeline parallelism": Scenario(
        Setup(pp=3, pool=16, v2_runner=_V2), (job("a", 4, 8),), resets=(2, 3)
    ),
}


def reproduce() -> str:
    simulate_on(under_the_main_patches(), CASES)
    return "through preemptions and cache resets, each request got the tokens that it gets alone"
