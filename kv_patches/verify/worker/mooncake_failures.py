from kv_patches.verify import Fault
from kv_patches.verify.harness.mooncake.fleet import TIMEOUT_S, LegResult, MooncakeFleet, prompt


def stall_a_write() -> None:
    with MooncakeFleet() as fleet:
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
        prefill.transport.stall(100)
        prefill.prefill("stalled", prompt(1))
        if fleet.result(decode.decode("stalled", prompt(1), prefill), 60) is LegResult.WAITS:
            raise Fault("a write timed out, and the request still waits")
        fleet.wait(10)
        others = fleet.overwrite(decode)
        fleet.wait(100)
        if LegResult.WRONG in [fleet.result(decode.send(list(leg.job.prompt), 2)) for leg in others]:
            raise Fault("a write timed out, and later landed in the blocks of another request")
        if not decode.is_idle:
            raise Fault("a write timed out, and its blocks have not come back")


def reproduce() -> str:
    stall_a_write()
    with MooncakeFleet() as fleet:
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
        if fleet.result(decode.decode("lost", prompt(1), prefill), TIMEOUT_S + 70) is LegResult.WAITS:
            raise Fault("the prefill server answered with an error, and the request still waits")
        leg = decode.decode("asked", prompt(2), prefill)
        fleet.wait(1)
        prefill.kill()
        if fleet.result(leg, 10) is LegResult.WAITS:
            raise Fault("the prefill server died, and the request still waits")
        fleet.check_drained(within_s=10)
    return (
        "requests ended with an error, and kept their blocks until the prefill server could no longer write"
    )
