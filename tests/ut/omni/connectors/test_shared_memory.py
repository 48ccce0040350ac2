import fcntl
import os

import pytest

pytest.importorskip("vllm_omni")

import torch
from vllm_omni.distributed.omni_connectors.connectors import shm_connector
from vllm_omni.entrypoints import stage_utils

from kv_patches.omni.connectors.segments import Segments
from kv_patches.runtime import state_of
from kv_patches.verify.harness.omni_connectors import EDGE, eventually, in_thread, received


@pytest.fixture
def sender(rig):
    return rig.shared_memory()


@pytest.fixture
def read(rig):
    receiver = rig.shared_memory()
    return lambda key, metadata=None: received(receiver.get(*EDGE, key, metadata))


@pytest.mark.parametrize("payload", [{}, [], 0, "", {"a": 1}], ids=repr)
def test_any_payload_arrives_and_leaves_no_file(rig, sender, read, payload):
    sender.put(*EDGE, rig.tag, payload)
    assert read(rig.tag) == payload
    assert rig.files() == []


def test_a_bare_tensor_arrives_by_its_handle(rig, sender, read):
    _, size, metadata = sender.put(*EDGE, rig.tag, torch.arange(6))
    assert metadata == {"shm": {"name": rig.tag, "size": size}, "size": size}
    assert read(rig.tag, {rig.tag: metadata}).tolist() == list(range(6))


@pytest.mark.parametrize("metadata", [{}, {"source_host": "127.0.0.1", "source_port": 1}, "text"], ids=str)
def test_metadata_without_a_handle_falls_back_on_the_key(rig, sender, read, metadata):
    sender.put(*EDGE, rig.tag, {"a": 1})
    assert read(rig.tag, metadata) == {"a": 1}


@pytest.mark.parametrize(
    "damage", [None, {"name": None}, {"name": "a/b"}, {"size": 2}, {"size": -1}], ids=str
)
def test_a_bad_handle_is_logged_and_loses_nothing(rig, sender, read, log, damage):
    _, _, metadata = sender.put(*EDGE, rig.tag, {"a": 1})
    assert read(rig.tag, {"shm": damage and metadata["shm"] | damage}) is None
    assert rig.tag in log.text
    assert read(rig.tag, metadata) == {"a": 1}


def test_a_sender_that_keeps_the_lock_does_not_block_the_receiver(rig, sender, read):
    sender.put(*EDGE, rig.tag, {"a": 1})
    results = []
    with open(f"/dev/shm/shm_{rig.tag}_lockfile.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        in_thread(lambda: results.append(read(rig.tag))).join(5)
        assert results == [None]
    assert read(rig.tag) == {"a": 1}


def test_a_key_put_again_while_its_last_payload_is_decoded_stays_readable(rig, sender, read):
    slow = rig.shared_memory()
    decode = slow.deserialize_obj
    slow.deserialize_obj = lambda data: (sender.put(*EDGE, rig.tag, {"a": 2}), decode(data))[1]
    sender.put(*EDGE, rig.tag, {"a": 1})
    assert received(slow.get(*EDGE, rig.tag)) == {"a": 1}
    assert read(rig.tag) == {"a": 2}


def test_cleanup_removes_the_requests_segments_and_no_others(rig, sender, read):
    a = rig.tag
    others = [f"{a}_retry_0_0", f"retry_{a}", f"{a}_0_0_0", f"{a}_1_0_0", f"omni_0_to_1_kv_cache_b_{a}"]
    for key in [a, f"{a}_0_0", f"{a}_0_17", f"{a}_0_0_3_1", f"omni_0_to_1_kv_cache_{a}", *others]:
        sender.put(*EDGE, key, {"key": key})
    for _ in range(2):
        sender.cleanup(a)
        sender.cleanup("0")
    assert [read(key) for key in others] == [{"key": key} for key in others]
    assert rig.files() == []


def test_cleanup_of_one_key_leaves_the_requests_other_chunks(rig, sender, read):
    for chunk in range(2):
        sender.put(*EDGE, f"{rig.tag}_0_{chunk}", {"chunk": chunk})
    assert sender.cleanup(f"{rig.tag}_0_0") is True
    assert sender.cleanup(f"{rig.tag}_0_0") is False
    assert read(f"{rig.tag}_0_1") == {"chunk": 1}
    assert rig.files() == []


def test_close_removes_every_unread_segment_and_can_be_repeated(rig, sender):
    for chunk in range(3):
        sender.put(*EDGE, f"{rig.tag}_0_{chunk}", {"chunk": chunk})
    sender.close()
    sender.close()
    assert rig.files() == []


@pytest.mark.parametrize("was_read", [True, False])
@pytest.mark.parametrize("ending", ["cleanup", "close"])
def test_a_sender_leaves_a_key_that_another_has_put_since(rig, sender, read, ending, was_read):
    sender.put(*EDGE, rig.tag, {"from": "a"})
    if was_read:
        read(rig.tag)
    rig.shared_memory().put(*EDGE, rig.tag, {"from": "b"})
    sender.cleanup(rig.tag) if ending == "cleanup" else sender.close()
    assert read(rig.tag) == {"from": "b"}


def test_a_sender_forgets_the_keys_that_were_read(rig, sender, read):
    for chunk in range(50):
        sender.put(*EDGE, f"{rig.tag}_0_{chunk}", {"chunk": chunk})
        read(f"{rig.tag}_0_{chunk}")
        assert remembered(sender) <= 1
    assert eventually(lambda: not remembered(sender), 5)


@pytest.mark.parametrize("suffix", ["/", "é", "x" * 300])
def test_a_put_that_fails_leaves_no_file(rig, sender, suffix):
    stored, _, _ = sender.put(*EDGE, rig.tag + suffix, {"a": 1})
    assert os.path.exists(f"/dev/shm/{rig.tag}{suffix}") if stored else rig.files() == []


def test_a_segment_that_another_plugins_writer_made_is_read_and_cleaned_up(rig, sender, read, monkeypatch):
    monkeypatch.setattr(shm_connector, "shm_write_bytes", stage_utils.shm_write_bytes)
    assert read(rig.tag, sender.put(*EDGE, rig.tag, {"a": 1})[2]) == {"a": 1}
    sender.put(*EDGE, rig.tag, {"a": 2})
    sender.cleanup(rig.tag)
    assert rig.files() == []


def test_a_plugin_that_keeps_payloads_elsewhere_gets_its_own_handle_back(rig, sender, read, monkeypatch):
    kept = []

    def write(payload, name):
        kept.append(payload)
        return {"name": name, "size": len(payload), "slot": len(kept) - 1}

    monkeypatch.setattr(shm_connector, "shm_write_bytes", write)
    monkeypatch.setattr(shm_connector, "shm_read_bytes", lambda handle: kept[handle["slot"]])
    assert read(rig.tag, sender.put(*EDGE, rig.tag, {"a": 1})[2]) == {"a": 1}


def test_a_sender_leaves_the_lock_file_to_a_stock_receiver_that_has_read_the_segment(rig, sender):
    """0.18 looks for the file and then removes it, and loses the payload if it goes in between."""
    stage_utils.shm_read_bytes(sender.put(*EDGE, rig.tag, {"a": 1})[2]["shm"])
    assert eventually(lambda: not remembered(sender), 5)
    assert rig.files() == [f"shm_{rig.tag}_lockfile.lock"]


def remembered(sender):
    """The most keys that our table or the engine's own list has. 0.18 has no list."""
    return max(len(state_of(sender, Segments)._table), len(vars(sender).get("_pending_keys", ())))
