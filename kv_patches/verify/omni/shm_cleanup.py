"""Requests `a` and `a_retry` have unread segments, and `a` is cleaned up. Then a key changes hands."""

from kv_patches.verify import Fault
from kv_patches.verify.harness.omni_connectors import EDGE, Rig, received


def reproduce() -> str:
    with Rig() as rig:
        first, second, receiver = rig.shared_memory(), rig.shared_memory(), rig.shared_memory()
        key = f"{rig.tag}_retry_0_0"
        first.put(*EDGE, f"{rig.tag}_0_0", {"from": "a"})
        first.put(*EDGE, key, {"from": "a_retry"})
        first.cleanup(rig.tag)
        if received(receiver.get(*EDGE, key)) is None:
            raise Fault("cleaning up request a removed the payload of request a_retry")
        if left := rig.files():
            raise Fault(f"cleanup left {len(left)} files of its request in /dev/shm")
        second.put(*EDGE, key, {"from": "second"})
        first.close()
        if received(receiver.get(*EDGE, key)) is None:
            raise Fault("closing one sender removed another sender's segment")
    return "cleanup and close removed their own segments, and no others"
