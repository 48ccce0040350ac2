from kv_patches.verify import Fault
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import REMOTE_DECODE, Fleet


def reproduce() -> str:
    with Fleet() as fleet:
        prefill, first, second = (fleet.start(role) for role in ("kv_producer", "kv_consumer", "kv_consumer"))
        work = job("a", 10, 4)
        hand_off = fleet.ask(prefill, work, REMOTE_DECODE).hand_off
        if not fleet.ask(first, work, hand_off).is_right:
            raise Fault("a hand-off that was held was not served")
        fleet.overwrite(prefill)
        again = fleet.ask(second, work, hand_off)
        if not again.failed:
            raise Fault(f"a hand-off was read after it had been freed, and {again.complaint()}")
    return "a hand-off that was sent to a second decode server, after it had been freed, failed there"
