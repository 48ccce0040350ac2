from dataclasses import replace

from kv_patches.verify import Fault
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl import ranks
from kv_patches.verify.harness.nixl.fleet import REMOTE_DECODE, SETUP, Fleet


def reproduce() -> str:
    with Fleet() as fleet:
        prefill = fleet.start("kv_producer")
        decode = fleet.start("kv_consumer", replace(SETUP, block_size=2 * SETUP.block_size))
        work = job("a", 19, 4)
        fleet.ask(decode, job("its start", 0, 1, prompt=work.prompt[:9]))
        hand_off = fleet.ask(prefill, work, REMOTE_DECODE).hand_off
        client = decode.send(work, hand_off)
        with fleet.network.congested():
            [read] = fleet.posted_reads()
        if read.remote_indices[0] != hand_off["remote_block_ids"][0][2]:
            raise Fault("with larger blocks and a prefix hit, the decode server read blocks of other tokens")
        # The worker cannot rearrange the older releases' cache in the shape that it has on a CPU.
        if not ranks.KEYS_APART and not fleet.run(lambda: client.is_right):
            raise Fault(f"with larger blocks on the decode server, {client.complaint()}")
    return "with larger blocks and a prefix hit, the decode server read the rest of the prompt"
