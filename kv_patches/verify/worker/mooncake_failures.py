from kv_patches.verify import Fault
from kv_patches.verify.harness.reports import mooncake
from kv_patches.verify.harness.reports.decoder import Decoder, Fate


def reproduce() -> str:
    decoder, prefill = Decoder(), mooncake.Prefill()
    connector, [worker] = mooncake.make_connector(decoder), prefill.workers
    failures = {
        "answered with an error": lambda: worker.answer(err_reqs=list(decoder.fates)[-1:], err_msg="failed"),
        "died": prefill.die,
    }
    for what, fail in failures.items():
        mooncake.pull(connector, prefill, {what: decoder.admit(what)})
        worker.await_pull()
        fail()
        decoder.follow(connector, limit_s=2)
        if decoder.fates[what] is not Fate.ERROR or not decoder.is_idle:
            raise Fault(f"the prefill server {what}, and the request still {decoder.fates[what].value}")
    return (
        "requests ended with an error and freed their blocks when the prefill server failed, and when it died"
    )
