from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import simulate_after

JOBS = (job("a", 8, 4, aborts=1), job("b", 7, 1, Transfers(Load(7)), arrives=1))


def reproduce() -> str:
    simulate_after("an abort in mid-step", Setup(pool=3), *JOBS)
    return "a load got an aborted request's blocks only after the step that wrote to them"
