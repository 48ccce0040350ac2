"""Shorthand for the tests of the transfer-engine connector."""

from kv_patches.verify.harness.omni_connectors import EDGE, KIB, received

BLOCK = 4 * KIB


def offer(sender, key, payload):
    return sender.put(*EDGE, key, payload)[2]


def pull(receiver, key, metadata=None):
    return received(receiver.get(*EDGE, key, metadata))
