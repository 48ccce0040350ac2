from kv_patches.verify import Fault
from kv_patches.verify.harness.mooncake.fleet import LegResult, MooncakeFleet, prompt
from kv_patches.verify.harness.reports import mooncake
from kv_patches.verify.harness.reports.decoder import Ending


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
    server, prefill = mooncake.DecodeServer(), mooncake.Prefill()
    [worker] = prefill.workers

    def ask(request_id: str) -> set[int]:
        server.add(request_id, prefill)
        server.run(until=worker.has_message)
        return worker.await_pull()

    def expect_end(request_id: str) -> None:
        if (
            not server.run(until=lambda: server.is_idle, limit_s=4)
            or server.endings[request_id] is not Ending.ERROR
        ):
            raise Fault(f"the prefill server {request_id}, and the request still waits or keeps its blocks")

    ask("answered with an error")
    worker.answer(err_reqs=["answered with an error"], err_msg="failed")
    expect_end("answered with an error")

    with mooncake.shortest_timeout():
        blocks = ask("answered late")
        server.run(until=lambda: server.endings["answered late"] is Ending.ERROR, limit_s=4)
    if server.run(until=lambda: 0 in server.references(blocks), limit_s=0.2):
        raise Fault(
            "a pull timed out, and its blocks were freed while the prefill server could still write them"
        )
    worker.answer(ok_reqs=["answered late"])
    expect_end("answered late")

    ask("died")
    prefill.die()
    expect_end("died")
    return (
        "requests ended with an error, and kept their blocks until the prefill server could no longer write"
    )
