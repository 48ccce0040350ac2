from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import simulate_after


def reproduce() -> str:
    for policy in ("recompute", "fail"):
        for kind, sync, windows in (("a sync", True, (None,)), ("a hybrid model's", False, (None, 64))):
            setup = Setup(tp=2, block_size=16, windows=windows, transfer=peer.transfer(policy=policy))
            plan = Transfers(Load(32, sync=sync, fails_on=(1,), fails_from=16))
            simulate_after(f"{kind} load failed on one rank (policy {policy})", setup, job("a", 40, 4, plan))
    return "after a failed load, each request got the right tokens or an error, as the policy says"
