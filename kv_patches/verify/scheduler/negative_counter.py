from vllm.v1.metrics import stats

from kv_patches.verify import NotApplicable
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Simulation, prepare, simulate_after

SETUP = Setup(async_scheduling=False, token_budget=8, transfer=peer.transfer(policy="fail"))
FAILS_TO_LOAD = job("a", 13, 1, Transfers(Load(8, fails_on=(0,))))


def load_after_a_preemption() -> Simulation:
    """The peer gets the prefix while the request's first chunk runs."""
    simulation = prepare(SETUP, job("a", 13, 1), resets=(1,))
    simulation.step()
    simulation.peer.scripts["a"] = Transfers(Load(8, sync=True, again=True))
    return simulation.run()


def reproduce() -> str:
    if hasattr(stats, "PrefillStats"):
        raise NotApplicable("this build's API server subtracts no counts of a prompt's tokens")
    simulate_after("a failed load", SETUP, FAILS_TO_LOAD)
    load_after_a_preemption()
    return "the API server counted a request whose load failed, and one that was loaded after a preemption"
