import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("vllm_omni")

import zmq

from kv_patches.verify.harness.omni_connectors import (
    EDGE,
    eventually,
    pool_in_use,
)
from tests.ut.omni.connectors.transfers import BLOCK, offer, pull


@contextlib.contextmanager
def write_held_up(sender, receiver, key, metadata):
    """The pull's future, while its sender is in the middle of the write."""
    sender.engine.may_write.clear()
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(pull, receiver, key, metadata)
        assert sender.engine.writing.wait(10)
        try:
            yield future
        finally:
            sender.engine.may_write.set()


@pytest.mark.parametrize("new_size", [BLOCK - 1, BLOCK + 1, 2 * BLOCK])
def test_a_pull_of_the_wrong_size_writes_nothing_and_loses_nothing(rig, new_size):
    sender, receiver = rig.sender(), rig.receiver()
    receiver.pool.zero_()
    old = offer(sender, "key", b"1" * BLOCK)
    new = offer(sender, "key", b"2" * new_size)
    assert pull(receiver, "key", old) is None
    assert not receiver.pool.any()
    assert pull(receiver, "key", new) == b"2" * new_size
    assert eventually(lambda: pool_in_use(sender) == pool_in_use(receiver) == 0)


def test_a_payload_cleaned_up_in_mid_write_is_not_replaced_by_another_requests(rig):
    sender, receiver = rig.sender(), rig.receiver()
    with write_held_up(sender, receiver, "a", offer(sender, "a", b"a" * BLOCK)) as future:
        sender.cleanup("a", *EDGE)
        offer(sender, "b", b"b" * BLOCK)
    assert future.result() == b"a" * BLOCK
    assert pool_in_use(sender) == BLOCK


def test_a_key_put_again_in_mid_write_keeps_its_new_payload(rig):
    sender, receiver = rig.sender(), rig.receiver()
    with write_held_up(sender, receiver, "key", offer(sender, "key", b"1" * BLOCK)) as future:
        new = offer(sender, "key", b"2" * BLOCK)
    assert future.result() == b"1" * BLOCK
    assert pull(receiver, "key", new) == b"2" * BLOCK
    assert pool_in_use(sender) == 0


def test_a_failed_write_can_be_pulled_again(rig):
    sender, receiver = rig.sender(), rig.receiver()
    metadata = offer(sender, "key", b"payload")
    sender.engine.result = -1
    assert pull(receiver, "key", metadata) is None
    sender.engine.result = 0
    assert pull(receiver, "key", metadata) == b"payload"
    assert not sender._local_buffers
    assert pool_in_use(sender) == pool_in_use(receiver) == 0


def test_a_sender_answers_garbage_with_an_error_and_goes_on(rig):
    sender, receiver = rig.sender(), rig.receiver()
    with zmq.Context() as context, context.socket(zmq.REQ) as peer:
        peer.rcvtimeo = 10_000
        peer.connect(f"tcp://127.0.0.1:{sender.zmq_port}")
        for garbage in (b"\xc1", b"\x81\xa1a\x01"):
            peer.send(garbage)
            assert peer.recv() == b"trans_error"
    assert pull(receiver, "key", offer(sender, "key", b"payload")) == b"payload"


def test_cleanup_frees_the_requests_keys_on_every_edge_and_no_others(rig):
    sender = rig.sender()
    others = ["a_retry_0_0", "retry_a", "a_0_0_0", "a_1_0_0", "omni_0_to_1_kv_cache_b_a", "a@0_1"]
    for key in ["a", "a_0_0", "a_0_17", "a_0_0_3_1", "omni_0_to_1_kv_cache_a", *others]:
        offer(sender, key, b"payload")
    sender.put("1", "2", "a_1_0", b"payload")
    for _ in range(2):
        sender.cleanup("a")
        sender.cleanup("0")
    assert list(sender._local_buffers) == [f"{key}@0_1" for key in others]
    assert pool_in_use(sender) == len(others) * BLOCK


def test_cleanup_of_one_key_leaves_the_requests_other_chunks(rig):
    sender = rig.sender()
    for chunk in range(3):
        offer(sender, f"a_0_{chunk}", b"payload")
    sender.cleanup("a_0_0")
    sender.cleanup("a_0_1", *EDGE)
    assert list(sender._local_buffers) == ["a_0_2@0_1"]
