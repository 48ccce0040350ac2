from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import simulate


def reproduce() -> str:
    setup = Setup(
        pool=7, policy="priority", prefix_caching=True, long_prefill_threshold=8, async_scheduling=False
    )
    simulate(setup, job("long", 24, 1, priority=1), job("short", 2, 1), job("urgent", 4, 4, arrives=1))
    return "a prefill that was preempted in mid-pass read only cached blocks that had been written"
