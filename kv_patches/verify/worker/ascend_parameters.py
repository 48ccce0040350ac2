from kv_patches.verify import Fault
from kv_patches.verify.harness.handoff.ascend import AscendScheduling


def reproduce() -> str:
    prefill, decode = (
        AscendScheduling("MooncakeConnectorV1", role) for role in ("kv_producer", "kv_consumer")
    )
    if not decode.send([2] * 10, prefill.hand_off([1] * 10))[0]:
        raise Fault("a request was given the KV of another prompt")
    if not prefill.send([3] * 10, prefill.hand_off([3] * 10))[0]:
        raise Fault("a prefill server's workers were asked to load, which kills them")
    if decode.send([4] * 10, prefill.hand_off([4] * 10))[0]:
        raise Fault("a request did not load the KV of its own prompt")
    return "a request with another's hand-off, and one at the wrong server, were computed where they arrived"
