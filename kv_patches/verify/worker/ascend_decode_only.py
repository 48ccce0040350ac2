from kv_patches.verify import Fault
from kv_patches.verify.harness.decode_only import without_prefill_weights
from kv_patches.verify.harness.handoff.ascend import AscendScheduling


def reproduce() -> str:
    prefill, decode = (
        AscendScheduling("MooncakeConnectorV1", role) for role in ("kv_producer", "kv_consumer")
    )
    with without_prefill_weights(decode.scheduler):
        decode.send([1] * 10, None)
        if not decode.send([2], None)[0]:
            raise Fault("a prompt of one token, which runs as a decode, was not served")
        if decode.send([3] * 10, prefill.hand_off([3] * 10))[1] is None:
            raise Fault("a request did not load the KV of its own prompt")
    return "a plain request failed on a server without prefill weights, and those that it can serve ran"
