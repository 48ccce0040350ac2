from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.schedulers import variants
from kv_patches.verify.harness.simulation import Scenario, simulate_on

CONSUMER = Setup(pool=3, async_scheduling=False, transfer=peer.transfer("kv_consumer"))
CASES = {
    "a load": Scenario(CONSUMER, (job("a", 7, 3, peer.Transfers(peer.Load(5, again=True))),)),
    "a shortage of blocks": Scenario(CONSUMER, (job("a", 4, 6), job("b", 4, 6))),
}


def reproduce() -> str:
    copies = {
        name: variant
        for name, variant in variants().items()
        if name.endswith(("balance", "dynamic-batch", "recompute"))
    }
    simulate_on(copies, CASES)
    return "on each copy of the scheduler, a loaded request got its own tokens, and no request was left over"
