"""A pull times out while its sender is writing, and another request is pulled before the write lands."""

from kv_patches.verify import Fault
from kv_patches.verify.harness.omni_connectors import (
    EDGE,
    KIB,
    Rig,
    eventually,
    pool_in_use,
    received,
    shorten_timeouts,
)


def reproduce() -> str:
    with Rig() as rig:
        slow, healthy, receiver = rig.sender(), rig.sender(), rig.receiver()
        received(receiver.get(*EDGE, "first", slow.put(*EDGE, "first", b"connects")[2]))
        slow.engine.written.clear()
        slow.engine.may_write.clear()
        shorten_timeouts(receiver, 0.3)
        receiver.get(*EDGE, "late", slow.put(*EDGE, "late", b"L" * 4 * KIB)[2])
        del receiver._get_req_socket
        other = receiver.get(*EDGE, "other", healthy.put(*EDGE, "other", b"o" * 4 * KIB)[2])
        slow.engine.may_write.set()
        slow.engine.written.wait(10)
        if received(other) != b"o" * 4 * KIB:
            raise Fault("the late write landed in another request's buffer")
        if not eventually(lambda: pool_in_use(receiver) == 0):
            raise Fault("the timed-out pull's buffer never went back to the pool")
    return "the buffer was held until the late write had landed, and then freed"
