from kv_patches.verify import Fault
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import prepare

REQUESTS = 8


def reproduce() -> str:
    # Each request fills two blocks. The first needs a third at once, and the others not yet.
    jobs = [job(f"r{index}", 5 if index else 8, 3) for index in range(REQUESTS)]
    simulation = prepare(Setup(pool=2 * REQUESTS, transfer=peer.transfer(role="kv_consumer")), *jobs)
    while not simulation.preemptions and simulation.tick < 10:
        simulation.step()
    if simulation.preemptions != 1:
        raise Fault(
            f"to find one block, the scheduler preempted {simulation.preemptions} of {REQUESTS} requests"
        )
    return f"to find one block, the scheduler preempted 1 of {REQUESTS} requests"
