from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.schedulers import has_upstream_fix, under_the_main_patches
from kv_patches.verify.harness.simulation import Scenario, simulate_on

JOBS = (job("a", 4, 2), job("b", 4, 1, transfers=peer.HAND_OFF))
CASES = {
    f"a preemption on a {server} server": Scenario(Setup(pool=2, transfer=peer.transfer(role)), JOBS)
    for server, role in {"prefill": "kv_producer", "kv_both": "kv_both"}.items()
    # With upstream's fix, what a kv_both server still gets wrong here is for scheduler.kv-both-livelock.
    if role != "kv_both" or not has_upstream_fix()
}


def reproduce() -> str:
    simulate_on(under_the_main_patches(), CASES)
    return "a prefill that was preempted in its last step handed off the blocks that hold its prompt"
