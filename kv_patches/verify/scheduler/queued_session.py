from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import simulate


def reproduce() -> str:
    sessions = (job(name, 4, 1, later_chunks=((1, 2),)) for name in "ab")
    simulate(Setup(pool=2, async_scheduling=False), *sessions)
    return "two sessions that held the whole pool between them both had their next turn"
