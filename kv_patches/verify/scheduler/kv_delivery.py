from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import Scenario, simulate_on_each_scheduler


def reproduce() -> str:
    producer = Setup(pool=2, transfer=peer.transfer("kv_producer"))
    jobs = (job("a", 4, 2), job("b", 4, 1, hands_off=True))
    simulate_on_each_scheduler({"a preemption on a prefill server": Scenario(producer, jobs)})
    return "a prefill that was preempted in its last step handed off the blocks that hold its prompt"
