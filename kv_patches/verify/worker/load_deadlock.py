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
    return "loads that held the pool ran, under priority scheduling and after a failure"
