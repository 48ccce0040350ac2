import threading

from kv_patches.verify import Fault
from kv_patches.verify.harness.reports import ascend_hybrid
from kv_patches.verify.harness.reports.decoder import TWO_GROUPS, Decoder, Ending


def reproduce() -> str:
    decoder, started = Decoder(TWO_GROUPS), threading.Event()

    def failing_read() -> int:
        started.wait()
        return -1

    connector = ascend_hybrid.make_connector(decoder, failing_read)
    ascend_hybrid.start_load(connector, ascend_hybrid.metadata_of("a", decoder.admit("a")))
    started.set()
    decoder.follow(connector)
    if decoder.endings["a"] is not Ending.ERROR or not decoder.is_idle:
        raise Fault(f"a read failed, and the request {decoder.endings['a'].value}")
    return "a failed read ended the request with an error, and its blocks were freed"
