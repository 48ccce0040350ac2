"""What the NIXL tests share."""

import pytest

from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import CONNECTOR, REMOTE_DECODE

any_policy = pytest.mark.parametrize("policy", ["fail", "recompute"])
with_heartbeats = pytest.mark.skipif(
    "on_new_request" not in dir(CONNECTOR), reason="this release does not renew leases"
)


def prefilled(fleet, prefill, name, length=10):
    work = job(name, length, 4)
    return work, fleet.ask(prefill, work, REMOTE_DECODE).hand_off


def as_from_stock(hand_off):
    return {name: value for name, value in hand_off.items() if not name.startswith("kv_patches")}


def between_layers(node):
    """As an attention layer does, in a forward pass that no CUDA graph has captured."""
    for rank in node.server.executor.ranks:
        rank.connector.save_kv_layer("layer.0", None, None)


def assert_load_failed(client, policy="fail"):
    assert not client.complaint(), client.complaint()
    assert client.failed if policy == "fail" else client.is_right
