from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCoreProc

from kv_patches.verify import Fault
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import prepare


def reproduce() -> str:
    simulation = prepare(
        Setup(prefix_caching=True), job("a", 9, 4, peer.Transfers(peer.Load(8))), job("b", 3, 9)
    )
    simulation.step()
    core = simulation.server.core
    # The process's class adds the queues and the main loop. Only the pause is asked of it.
    pausing = object.__new__(EngineCoreProc)
    pausing.__dict__ = vars(core)
    pausing.engines_running = False
    pause = pausing.pause_scheduler("keep")
    while pausing.has_work() and simulation.tick < 20:
        simulation.step()
    try:
        pausing._notify_idle_state_callbacks()
    except RuntimeError as error:
        raise Fault("/pause?mode=keep during a load killed the engine") from error
    if not (pause.done() and pause.exception()):
        raise Fault("/pause?mode=keep during a load did not say that the cache is not cleared")
    core.scheduler.set_pause_state(PauseState.UNPAUSED)
    simulation.run()
    return "/pause?mode=keep during a load answered with an error, and the requests went on after /resume"
