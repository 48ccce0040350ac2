"""A payload is pulled over TCP, and the scripted engine notes which of Mooncake's writes was used."""

from kv_patches.verify import Fault
from kv_patches.verify.harness.omni_connectors import EDGE, Rig, received


def reproduce() -> str:
    with Rig() as rig:
        sender, receiver = rig.sender(), rig.receiver()
        if received(receiver.get(*EDGE, "key", sender.put(*EDGE, "key", b"payload")[2])) != b"payload":
            raise Fault("the payload did not arrive")
        if sender.engine.spun:
            raise Fault("the sender waited in Mooncake's blocking write, which keeps a core busy")
    return "the sender submitted its write and slept until it had ended"
