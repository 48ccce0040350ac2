from unittest import mock

import pytest

pytest.importorskip("vllm_omni")


from kv_patches.omni.connectors import spinning_sender
from kv_patches.verify.harness.omni_connectors import (
    ScriptedEngine,
    engine_config,
    engine_module,
    pool_in_use,
)
from tests.ut.omni.connectors.transfers import BLOCK, offer, pull


@pytest.mark.parametrize(("protocol", "spins"), [("tcp", False), ("rdma", True)])
def test_only_a_write_over_tcp_is_submitted(rig, protocol, spins):
    sender = rig.sender(protocol=protocol)
    assert pull(rig.receiver(), "key", offer(sender, "key", b"payload")) == b"payload"
    assert sender.engine.spun == spins


@pytest.mark.parametrize(
    ("variables", "spins"),
    [
        ({}, True),
        ({"MC_FORCE_TCP": "1", "MC_FORCE_HCA": "1"}, True),
        ({"MC_FORCE_TCP": "1", "MC_USE_TENT": "1"}, True),
        # Mooncake does not read the value.
        ({"MC_FORCE_TCP": "0"}, False),
    ],
    ids=str,
)
def test_a_sender_that_mooncake_may_put_on_rdma_keeps_the_blocking_write(
    rig, monkeypatch, log, variables, spins
):
    monkeypatch.delenv("MC_FORCE_TCP")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    sender = rig.sender(protocol="tcp")
    assert pull(rig.receiver(), "key", offer(sender, "key", b"payload")) == b"payload"
    assert sender.engine.spun == spins == ("stands aside" in log.text)


@pytest.mark.parametrize("refusal", [0, 2**64 - 1])
def test_a_write_that_cannot_be_submitted_is_left_to_the_blocking_call(rig, monkeypatch, refusal):
    monkeypatch.setattr(ScriptedEngine, "batch_transfer_async_write", lambda *_: refusal)
    sender = rig.sender()
    assert pull(rig.receiver(), "key", offer(sender, "key", b"payload")) == b"payload"


def test_a_write_that_outlasts_the_limit_fails_and_keeps_its_payload(rig, monkeypatch):
    monkeypatch.setattr(spinning_sender, "time_limit_s", lambda size: 0.05)
    sender, receiver = rig.sender(), rig.receiver()
    sender.engine.may_write.clear()
    sender.engine.result = -1
    assert pull(receiver, "key", offer(sender, "key", b"payload")) is None
    assert not sender.engine.written.is_set()
    assert pool_in_use(sender) == BLOCK


@pytest.mark.parametrize(("value", "seconds"), [(None, 30), (" 120", 120), ("60s", 60), ("1", 5), ("", 5)])
def test_the_time_limit_is_mooncakes(monkeypatch, value, seconds):
    monkeypatch.delenv("MC_TRANSFER_TIMEOUT", raising=False)
    if value is not None:
        monkeypatch.setenv("MC_TRANSFER_TIMEOUT", value)
    assert spinning_sender.time_limit_s(2 * 10**9) == seconds + 2


def test_an_engine_with_a_write_of_its_own_keeps_it_and_the_log_says_so(rig, log):
    class Vendors(ScriptedEngine):
        pass

    with mock.patch.object(engine_module, "TransferEngine", Vendors):
        sender = rig.adopt(engine_module.MooncakeTransferEngineConnector(engine_config("sender", BLOCK)))
    assert pull(rig.receiver(), "key", offer(sender, "key", b"payload")) == b"payload"
    assert sender.engine.spun
    assert "this sender spins" in log.text
