from kv_patches.runtime.build import Build
from kv_patches.transfer.releases import ASSERTS_NO_ALIGNED_HITS
from kv_patches.verify import Fault, NotApplicable
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers, transfer
from kv_patches.verify.harness.simulation import Scenario, Simulation

SETUP = Setup(async_scheduling=False, recurrent=True, prefix_caching=True, transfer=transfer())


def reproduce() -> str:
    if ASSERTS_NO_ALIGNED_HITS.holds(Build.installed()):
        raise NotApplicable("its scheduler takes no load for such a model")
    try:
        Simulation(Scenario(SETUP, (job("a", 13, 2, Transfers(Load(8, sync=True))),))).run()
    except Fault as fault:
        raise Fault(f"after a synchronous load of a recurrent state, {fault}") from fault
    return "a hybrid model gave the right tokens after a cache had offered a synchronous load"
