from kv_patches.runtime.gauges import held_in_server
from kv_patches.verify import Fault
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup, free_blocks


def reproduce() -> str:
    engine = Driver(Setup(async_scheduling=False, transfer=peer.transfer("kv_producer")))
    engine.add_request("a", range(10, 20), 1, peer.HAND_OFF)
    engine.run_steps()
    taken, shown = engine.setup.pool - free_blocks(engine.scheduler), held_in_server()["save"].blocks
    if shown != taken:
        raise Fault(f"a hand-off holds {taken} blocks, and the metrics show {shown}")
    engine.run_steps(finished_sending={"a"})
    if shown := held_in_server()["save"].blocks:
        raise Fault(f"a hand-off has ended, and the metrics still show {shown} blocks")
    return f"the metrics showed the {taken} blocks of a hand-off until it had ended"
