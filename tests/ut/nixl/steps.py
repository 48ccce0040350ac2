"""What the NIXL tests share."""

import contextlib
from unittest import mock

import pytest

from kv_patches.runtime import Row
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


def warm(fleet, node, work, tokens):
    """Puts the start of the prompt in the server's prefix cache."""
    if tokens:
        fleet.ask(node, job(f"start of {work.id}", 0, 1, prompt=work.prompt[: tokens + 1]))


def assert_loaded(client):
    """The answer is right, and its server has computed only the prompt's last token."""
    assert client.is_right, client.complaint() or client
    assert client.started_at == len(client.job.prompt) - 1


@contextlib.contextmanager
def stock(is_stock):
    """A server that is built in this block gets none of the rules of `connectors/nixl`."""
    set_up = Row._set_up

    def without_nixl(row, *args):
        if not (is_stock and any(name.startswith("worker.nixl") for name in row.patches)):
            set_up(row, *args)

    with mock.patch.object(Row, "_set_up", without_nixl):
        yield
