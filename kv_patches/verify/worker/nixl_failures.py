from dataclasses import replace

from kv_patches.verify import Fault
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import REMOTE_DECODE, SETUP, Fleet


def reproduce() -> str:
    with Fleet() as fleet:
        prefill, decode = fleet.start("kv_producer", replace(SETUP, tp=2)), fleet.start("kv_consumer")
        work = job("a", 10, 4)
        client = decode.send(work, fleet.ask(prefill, work, REMOTE_DECODE).hand_off)
        with fleet.network.congested():
            first, _ = fleet.posted_reads(2)
            first.state = "ERR"
            fleet.run(lambda: False, steps=5)
            if not decode.taken_blocks:
                raise Fault("a read failed, and the request's blocks were freed under its other read")
        fleet.run(lambda: client.done and not decode.taken_blocks)
        if not client.failed or decode.taken_blocks:
            raise Fault(client.complaint() or "a read failed, and the request or its blocks never ended")
    return "a failed read ended the request with an error, and its other read was awaited"
