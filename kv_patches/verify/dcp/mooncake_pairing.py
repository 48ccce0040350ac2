"""A prefill server without DCP sends a prompt to a decode server with DCP 2."""

import importlib.util

from kv_patches.connectors.mooncake.pairing import Sharding
from kv_patches.verify import Fault, NotApplicable

if importlib.util.find_spec("vllm.distributed.kv_transfer.kv_connector.v1.mooncake") is None:
    raise NotApplicable("this release has no MooncakeConnector")

from kv_patches.verify.harness.mooncake.sharded import ShardedPair


def reproduce() -> str:
    with ShardedPair(Sharding(tp=2, dcp=1, interleave=1), Sharding(tp=2, dcp=2, interleave=1)) as pair:
        outcome = pair.transfer()
    if outcome.wrong:
        raise Fault(f"TP2 to TP2/DCP2: {len(outcome.wrong)} decode ranks get other tokens' KV, with no error")
    if len(outcome.finished) < 2 or len(outcome.released) < 2:
        raise Fault("TP2 to TP2/DCP2: the request waits for ever, or the prefill side keeps its blocks")
    if not outcome.failed:
        return "TP2 to TP2/DCP2 arrives whole"
    return "TP2 to TP2/DCP2 ends as a load error, and the prefill side is released"
