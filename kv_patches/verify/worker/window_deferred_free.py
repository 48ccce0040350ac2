from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import simulate_after


def reproduce() -> str:
    loaded = job("b", 8, 1, Transfers(Load(7)), arrives=1)
    simulate_after("a window moved on in mid-step", Setup(pool=6, windows=(8,)), job("a", 17, 3), loaded)
    return "a load got the blocks that left a window only after the step that used them"
