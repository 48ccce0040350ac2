from kv_patches.verify import Fault
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import LEASE_S, REMOTE_DECODE, Fleet


def reproduce() -> str:
    with Fleet() as fleet:
        prefill, decode = fleet.start("kv_producer", engine_id="fixed"), fleet.start("kv_consumer")
        fleet.through(prefill, decode, job("a", 10, 4))
        work = job("b", 10, 4)
        hand_off = fleet.ask(prefill, work, REMOTE_DECODE).hand_off
        with prefill.frozen():
            client = decode.send(work, hand_off)
            fleet.wait(3 * LEASE_S, until=lambda: client.done)
            if not client.done:
                raise Fault("a request still waited for a frozen prefill server after three leases")
        if not fleet.through(fleet.restart(prefill), decode, job("c", 10, 4)).is_right:
            raise Fault("a prefill server that had restarted under its engine_id was not found again")
        fleet.check_drained()
    return "a request for a frozen prefill server failed in time, and the server was found after its restart"
