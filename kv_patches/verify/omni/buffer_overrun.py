"""4 KiB is put under a key, then 8 KiB, and the key is pulled with the first metadata."""

from kv_patches.verify import Fault
from kv_patches.verify.harness.omni_connectors import EDGE, KIB, Rig, received


def reproduce() -> str:
    with Rig() as rig:
        sender, receiver = rig.sender(), rig.receiver()

        def transfer(key: str, payload: bytes) -> object:
            return receiver.get(*EDGE, key, sender.put(*EDGE, key, payload)[2])

        gap, neighbour = transfer("gap", b"g" * 4 * KIB), transfer("neighbour", b"n" * 4 * KIB)
        received(gap)
        _, _, first = sender.put(*EDGE, "key", b"1" * 4 * KIB)
        sender.put(*EDGE, "key", b"2" * 8 * KIB)
        received(receiver.get(*EDGE, "key", first))
        if received(neighbour) != b"n" * 4 * KIB:
            raise Fault("the pull overwrote the neighbouring request's buffer")
    return "the pull was refused, and the neighbouring buffer is intact"
