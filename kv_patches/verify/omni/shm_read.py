"""A bare tensor goes through shared memory. Then a key is put twice, and read with its first handle."""

import torch

from kv_patches.verify import Fault
from kv_patches.verify.harness.omni_connectors import EDGE, Rig, received


def reproduce() -> str:
    with Rig() as rig:
        sender, receiver = rig.shared_memory(), rig.shared_memory()
        sender.put(*EDGE, rig.tag, torch.arange(4))
        tensor = received(receiver.get(*EDGE, rig.tag))
        if tensor is None or tensor.tolist() != [0, 1, 2, 3]:
            raise Fault("a bare tensor was consumed and lost")
        _, _, first = sender.put(*EDGE, rig.tag, {"text": "short"})
        sender.put(*EDGE, rig.tag, {"text": "long" * 100})
        receiver.get(*EDGE, rig.tag, first)
        if received(receiver.get(*EDGE, rig.tag, {"source_host": "127.0.0.1"})) != {"text": "long" * 100}:
            raise Fault("an old handle consumed the key's new payload, which was lost")
    return "the tensor arrived, and an old handle left the new payload readable"
