"""What the NIXL tests share."""

import pytest

from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import REMOTE_DECODE

any_policy = pytest.mark.parametrize("policy", ["fail", "recompute"])


def prefilled(fleet, prefill, name, length=10):
    work = job(name, length, 4)
    return work, fleet.ask(prefill, work, REMOTE_DECODE).hand_off


def as_from_stock(hand_off):
    return {name: value for name, value in hand_off.items() if not name.startswith("kv_patches")}


def assert_load_failed(client, policy="fail"):
    assert not client.complaint(), client.complaint()
    assert client.failed if policy == "fail" else client.is_right
