from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.transfer_simulation import job, simulate_after, wired
from kv_patches.verify.harness.wire import Load, Plan


def reproduce() -> str:
    for policy in ("recompute", "fail"):
        for kind, sync, windows in (("a sync", True, (None,)), ("a hybrid model's", False, (None, 64))):
            setup = Setup(tp=2, block_size=16, windows=windows, transfer=wired(policy=policy))
            plan = Plan(Load(32, sync=sync, fails_on=(1,), fails_from=16))
            simulate_after(f"{kind} load failed on one rank (policy {policy})", setup, job("a", 40, 4, plan))
    return "after a failed load, each request got the right tokens or an error, as the policy says"
