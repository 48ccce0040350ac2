from dataclasses import replace

from kv_patches.verify import Fault
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl import ranks
from kv_patches.verify.harness.nixl.fleet import SETUP, Fleet


def reproduce() -> str:
    with Fleet() as fleet:
        prefill = fleet.start("kv_producer")
        decode = fleet.start("kv_consumer", replace(SETUP, block_size=2 * SETUP.block_size))
        work = job("a", 19, 4)
        fleet.ask(decode, job("its start", 0, 1, prompt=work.prompt[:9]))
        client = fleet.through(prefill, decode, work)
        if ranks.KEYS_APART and client.failed and not client.complaint():
            return "a load into larger blocks that this release cannot rearrange failed, and the engine lived"
        if not client.is_right:
            raise Fault(f"with larger blocks and a prefix hit on the decode server, {client.complaint()}")
    return "with larger blocks and a prefix hit, the decode server read the rest of the prompt"
