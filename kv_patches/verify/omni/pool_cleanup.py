"""`cleanup("a")` while requests `a` and `a_retry` each have a payload in the sender's pool."""

from kv_patches.verify import Fault
from kv_patches.verify.harness.omni_connectors import EDGE, KIB, Rig, pool_in_use


def reproduce() -> str:
    with Rig() as rig:
        sender = rig.sender()
        sender.put(*EDGE, "a_0_0", b"a" * 8 * KIB)
        sender.put(*EDGE, "a_retry_0_0", b"r" * 4 * KIB)
        sender.cleanup("a")
        if (used := pool_in_use(sender)) != 4 * KIB:
            raise Fault(f"cleanup left {used // KIB} KiB in the pool, where the other request has 4")
    return "cleanup freed the request's payload, and no other"
