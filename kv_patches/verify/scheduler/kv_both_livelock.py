from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import simulate


def reproduce() -> str:
    simulate(Setup(pool=2, transfer=peer.transfer("kv_both")), job("a", 4, 3), job("b", 4, 3))
    return "two requests that cannot run together on a kv_both server finished one after the other"
