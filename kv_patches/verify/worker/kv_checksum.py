from kv_patches.verify import Fault
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import REMOTE_DECODE, Fleet

ENFORCE = {"kv_checksum": "enforce"}


def reproduce() -> str:
    with Fleet() as fleet:
        prefill, decode = (
            fleet.start(role, extra=ENFORCE, kv_load_failure_policy="fail")
            for role in ("kv_producer", "kv_consumer")
        )
        if not fleet.through(prefill, decode, job("sound", 10, 4)).is_right:
            raise Fault("a sound load was not served")
        work = job("damaged", 10, 4)
        hand_off = fleet.ask(prefill, work, REMOTE_DECODE).hand_off
        [layer] = prefill.server.executor.stages[0].model.stack
        layer.cache[1:, -1, 1] += 1
        client = fleet.ask(decode, work, hand_off)
        if not client.failed:
            raise Fault(
                f"a value of the KV changed on its way, and {client.complaint() or 'nothing was said'}"
            )
    return "a load in which a value had changed was a failed load, with kv_checksum set to enforce"
