from kv_patches.verify import Fault
from kv_patches.verify.harness.reports import nixl
from kv_patches.verify.harness.reports.decoder import TWO_GROUPS, Decoder, Ending, poll


def reproduce() -> str:
    decoder = Decoder(TWO_GROUPS)
    connector = nixl.make_connector(decoder)
    first, second = nixl.start_reads(connector, "a", decoder.admit("a"), count=2)
    first.state = "ERR"
    decoder.hear(poll(connector))
    if decoder.is_idle and decoder.endings["a"] is Ending.ERROR:
        raise Fault("a read failed, and the request's blocks were freed under its other read")
    second.state = "DONE"
    if decoder.endings["a"] is not Ending.RESUMED:
        decoder.hear(poll(connector))
    if decoder.endings["a"] is not Ending.ERROR or not decoder.is_idle:
        raise Fault(f"on a hybrid model, a read failed, and the request {decoder.endings['a'].value}")
    return "on a hybrid model, a failed read ended the request with an error, and its other read was awaited"
