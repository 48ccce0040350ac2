"""One receiver pulls a shard from each of two ranks: by rank, and by address."""

from vllm_omni.distributed.omni_connectors.utils import initialization

from kv_patches.verify import Fault
from kv_patches.verify.harness.omni_connectors import EDGE, Rig, address_of, received


def reproduce() -> str:
    with Rig() as rig:
        receiver, senders = rig.receiver(), [rig.sender(), rig.sender()]
        for rank, sender in enumerate(senders):
            try:
                receiver.update_sender_info(sender.host, sender.zmq_port, sender_rank=rank)
            except TypeError as error:
                raise Fault(f"a rank cannot be registered: {error}") from None
            shard = bytes([rank + 1]) * 1000 * (rank + 1)
            for way, metadata in (("rank", {"sender_rank": rank}), ("address", address_of(sender))):
                sender.put(*EDGE, way, shard)
                if received(receiver.get(*EDGE, way, metadata)) != shard:
                    raise Fault(f"rank {rank}'s shard could not be pulled by its {way}")
    if vars(initialization).get("KV_RANK_PORT_STRIDE") != 16:
        raise Fault("KV_RANK_PORT_STRIDE is not 16")
    return "pulled each rank's shard, by rank and by address"
