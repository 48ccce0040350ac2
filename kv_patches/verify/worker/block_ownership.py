from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Save, Transfers
from kv_patches.verify.harness.simulation import simulate_after


def reproduce() -> str:
    setup = Setup(tp=2, block_size=16, pool=4, async_scheduling=False)
    # The save starts one step after the load.
    for order, save_ticks in {"the load first": 6, "the save first": 1, "both in one step": 3}.items():
        plan = Transfers(Load(32, ticks=(3, 4)), (Save(ticks=(save_ticks,)),))
        simulate_after(f"an abort during a load, with {order}", setup, job("a", 40, 4, plan, aborts=1))
    queued = job("b", 40, 4, Transfers(empty_pull=0), aborts=2)
    simulate_after("the clean-up pull of a request aborted in the queue", setup, job("a", 40, 8), queued)
    return "an aborted request kept its blocks until its load and save had ended; late reports were ignored"
