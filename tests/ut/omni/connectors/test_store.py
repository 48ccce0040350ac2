from types import SimpleNamespace

import pytest

pytest.importorskip("vllm_omni")
mooncake = pytest.importorskip("mooncake.store")

from kv_patches.omni.connectors import store_soft_pin  # noqa: E402
from kv_patches.verify.harness.omni_connectors import EDGE  # noqa: E402


def test_payloads_are_still_soft_pinned(rig):
    if not hasattr(mooncake, "SoftPinAction"):
        pytest.skip("this Mooncake has with_soft_pin")
    assert rig.store().pin.soft_pin_action == mooncake.SoftPinAction.ENABLE
    assert not hasattr(mooncake.ReplicateConfig, "with_soft_pin")


@pytest.mark.parametrize(
    ("code", "stored"), [(0, True), (None, True), (True, True), (-200, False), (1, False), (False, False)]
)
def test_put_reports_what_the_store_returned(rig, code, stored):
    connector = rig.store()
    connector.store.result = code
    assert connector.put(*EDGE, "key", {"a": 1})[0] is stored
    assert (connector.health()["puts"], connector.health()["errors"]) == (stored, not stored)


def test_a_mooncake_with_neither_way_to_pin_does_not_stop_a_server(monkeypatch):
    """Every vllm-omni server imports the store connector, whether or not it uses it."""
    monkeypatch.delattr(mooncake, "SoftPinAction", raising=False)
    module = SimpleNamespace(ReplicateConfig=SimpleNamespace)
    store_soft_pin.add_old_name(module)
    assert module.ReplicateConfig is SimpleNamespace
