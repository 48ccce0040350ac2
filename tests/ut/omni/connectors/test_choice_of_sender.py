import pytest

pytest.importorskip("vllm_omni")


from kv_patches.verify.harness.omni_connectors import (
    address_of,
)
from tests.ut.omni.connectors.transfers import offer, pull


def test_ranks_and_addresses_leave_the_default_sender_alone(rig):
    default, ranked, receiver = rig.sender(), rig.sender(), rig.receiver()
    receiver.update_sender_info(default.host, default.zmq_port)
    receiver.update_sender_info(ranked.host, ranked.zmq_port, sender_rank=0)
    for metadata in ({"sender_rank": 0}, address_of(ranked)):
        offer(default, "key", {"from": "default"})
        assert pull(receiver, "key", metadata) is None
        offer(ranked, "key", {"from": "ranked"})
        assert pull(receiver, "key", metadata) == {"from": "ranked"}
        assert pull(receiver, "key") == {"from": "default"}


def test_an_unregistered_rank_does_not_get_the_default_senders_shard(rig, log):
    sender, receiver = rig.sender(), rig.receiver()
    receiver.update_sender_info(sender.host, sender.zmq_port)
    offer(sender, "key", b"rank 0")
    assert pull(receiver, "key", {"sender_rank": 3}) is None
    assert "sender_rank 3 was not registered" in log.text
    assert pull(receiver, "key") == b"rank 0"


@pytest.mark.parametrize(
    "damage",
    [
        {"data_size": 0},
        {"data_size": -8192},
        {"data_size": "big"},
        {"source_port": "x"},
        {"source_host": "a b"},
    ],
    ids=str,
)
def test_malformed_metadata_fails_only_its_own_get(rig, log, damage):
    sender, receiver = rig.sender(), rig.receiver()
    metadata = offer(sender, "key", b"payload")
    assert pull(receiver, "key", metadata | damage) is None
    assert next(iter(damage)) in log.text
    assert receiver.allocator.free_blocks == [(0, receiver.pool_size)]
    assert pull(receiver, "key", metadata) == b"payload"


@pytest.mark.parametrize("metadata", ["text", ["list"], 7, {"unrelated": 1}], ids=str)
def test_metadata_that_names_no_sender_is_refused(rig, log, metadata):
    assert pull(rig.receiver(), "key", metadata) is None
    assert "failed on its metadata" in log.text


def test_a_size_beyond_the_pool_loses_nothing(rig):
    sender, receiver = rig.sender(), rig.receiver()
    metadata = offer(sender, "key", b"payload")
    assert pull(receiver, "key", metadata | {"data_size": 2**50}) is None
    assert pull(receiver, "key", metadata) == b"payload"


def test_metadata_keeps_the_keys_that_a_vendors_build_adds():
    from kv_patches.omni.connectors.metadata import resolve

    given = {"source_host": "127.0.0.1", "source_port": "25100", "lease": 7}
    assert resolve(given, {}) == {"source_host": "127.0.0.1", "source_port": 25100, "lease": 7}
