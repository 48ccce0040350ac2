"""A receiver is closed while a thread that once called `get` is alive."""

import threading

from kv_patches.verify import Fault
from kv_patches.verify.harness.omni_connectors import EDGE, Rig, in_thread, received


def reproduce() -> str:
    with Rig() as rig:
        sender, receiver = rig.sender(), rig.receiver()
        pulled, finished = threading.Event(), threading.Event()

        def poll() -> None:
            received(receiver.get(*EDGE, "key", sender.put(*EDGE, "key", b"payload")[2]))
            pulled.set()
            finished.wait()

        in_thread(poll)
        pulled.wait(10)
        closing = in_thread(receiver.close)
        closing.join(1.5)
        blocked = closing.is_alive()
        finished.set()
        if blocked:
            raise Fault("close() blocked on the socket of an idle thread")
    return "close() returned while the polling thread was alive"
