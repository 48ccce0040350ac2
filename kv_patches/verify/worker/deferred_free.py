from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.transfer_simulation import job, simulate_after
from kv_patches.verify.harness.wire import Load, Plan

JOBS = (job("a", 8, 4, aborts=1), job("b", 7, 1, Plan(Load(7)), arrives=1))


def reproduce() -> str:
    simulate_after("an abort in mid-step", Setup(pool=3), *JOBS)
    return "a load got an aborted request's blocks only after the step that wrote to them"
