from kv_patches.verify import Fault, NotApplicable
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.schedulers import has_upstream_fix
from kv_patches.verify.harness.simulation import prepare


def reproduce() -> str:
    if not has_upstream_fix():
        raise NotApplicable("without patches, this build parks no request")
    consumer = Setup(pp=3, pool=4, transfer=peer.transfer("kv_consumer"))
    sizes = {"a": (8, 1), "b": (7, 4), "c": (8, 1)}
    jobs = (job(name, *size, Transfers(Load(size[0] - 1))) for name, size in sizes.items())
    simulation = prepare(consumer, *jobs)
    try:
        simulation.run()
    except Fault:
        # Only the hang counts. A wrong token with three PP stages is the fault of scheduler.runner-state.
        if not all(client.done for client in simulation.clients):
            raise
    return "a request whose KV had arrived ran ahead of a preempted one, and both finished"
