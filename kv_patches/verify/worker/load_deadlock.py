from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import simulate_after


def reproduce() -> str:
    loaded = job("a", 11, 1, Transfers(Load(11, ticks=(3,))), priority=1)
    urgent = job("b", 11, 1, arrives=1)
    by_priority = Setup(pool=4, policy="priority", async_scheduling=False)
    simulate_after("an urgent request arrived during a load", by_priority, loaded, urgent)

    retried = job("a", 11, 1, Transfers(Load(11, fails_on=(0,), again=True, heals=True)))
    simulate_after("a load failed", Setup(pool=4, async_scheduling=False), retried)

    # A window's load takes fewer blocks than its prefill does, so its reservation is too small once it fails.
    failed = job("a", 24, 1, Transfers(Load(23, fails_on=(0,), names_request=True)))
    behind_it = (job(name, 8, 1, Transfers(Load(7, ticks=(3,)))) for name in "bc")
    windowed = Setup(pool=9, windows=(6,), async_scheduling=False)
    simulate_after("the load of a model with a window failed", windowed, failed, *behind_it)
    return "loads that held the pool ran, under priority scheduling and after a failure"
