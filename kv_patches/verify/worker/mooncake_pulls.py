from kv_patches.verify import Fault
from kv_patches.verify.harness.mooncake.fleet import LegResult, MooncakeFleet, prompt


def reproduce() -> str:
    with MooncakeFleet() as fleet:
        prefill, decode, replica = (
            fleet.start(role, pool=128) for role in ("kv_producer", *["kv_consumer"] * 2)
        )
        fleet.loop.write_s = iter([0.1, 0.5, *[0.001] * 9]).__next__
        legs = [each.decode("retried", prompt(0), prefill) for each in (decode, replica)]
        fleet.step()
        prefill.prefill("retried", prompt(0))
        fleet.wait(0.3)
        fleet.overwrite(prefill)
        if LegResult.WRONG in [fleet.result(leg) for leg in legs]:
            raise Fault("a decode leg was sent to two replicas, and one of them got another request's KV")

        for number in range(1, 22):
            leg = decode.decode(f"abandoned{number}", prompt(number), prefill)
            fleet.step()
            leg.abort()
        if fleet.through(prefill, decode, 30) is not LegResult.RIGHT:
            raise Fault("21 requests reached only the decode server, and a healthy one waits behind them")
    return "both legs of a retried request got its KV, and 21 abandoned pulls did not delay a healthy one"
