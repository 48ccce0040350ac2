import contextlib
import gc
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("vllm_omni")

import zmq

from kv_patches.omni.connectors import lines, pulls
from kv_patches.verify.harness.omni_connectors import (
    EDGE,
    KIB,
    address_of,
    engine_module,
    eventually,
    free_port,
    in_thread,
    pool_in_use,
    received,
    shorten_timeouts,
)

BLOCK = 4 * KIB


def offer(sender, key, payload):
    return sender.put(*EDGE, key, payload)[2]


def pull(receiver, key, metadata=None):
    return received(receiver.get(*EDGE, key, metadata))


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


def time_out_in_mid_write(sender, receiver, key="late"):
    assert pull(receiver, "connect", offer(sender, "connect", b"x")) == b"x"
    sender.engine.writing.clear()
    sender.engine.may_write.clear()
    shorten_timeouts(receiver, 0.2)
    assert pull(receiver, key, offer(sender, key, b"L" * BLOCK)) is None
    del receiver._get_req_socket
    assert sender.engine.writing.wait(10)


@pytest.fixture
def silent_address():
    """A port that accepts connections and says nothing, as a frozen process does."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield {"source_host": "127.0.0.1", "source_port": server.getsockname()[1]}


# Choosing the sender.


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


# What the sender writes.


@pytest.mark.parametrize("new_size", [BLOCK - 1, BLOCK + 1, 2 * BLOCK])
def test_a_pull_of_the_wrong_size_writes_nothing_and_loses_nothing(rig, new_size):
    sender, receiver = rig.sender(), rig.receiver()
    receiver.pool.zero_()
    old = offer(sender, "key", b"1" * BLOCK)
    new = offer(sender, "key", b"2" * new_size)
    assert pull(receiver, "key", old) is None
    assert not receiver.pool.any()
    assert pull(receiver, "key", new) == b"2" * new_size
    assert pool_in_use(sender) == pool_in_use(receiver) == 0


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


# Pulls that fail.


def test_a_timed_out_buffer_is_held_until_the_sender_is_done(rig):
    sender, receiver = rig.sender(), rig.receiver()
    time_out_in_mid_write(sender, receiver)
    assert pool_in_use(receiver) == BLOCK
    sender.engine.may_write.set()
    assert eventually(lambda: pool_in_use(receiver) == 0)


@pytest.mark.parametrize("cleaned_up", [False, True])
def test_a_write_that_the_sender_gave_up_on_keeps_its_buffer_a_while_longer(rig, monkeypatch, cleaned_up):
    lingering, lingered = threading.Event(), threading.Event()
    monkeypatch.setattr(pulls, "_linger", lambda: (lingering.set(), lingered.wait(20)))
    sender, receiver = rig.sender(), rig.receiver()
    time_out_in_mid_write(sender, receiver)
    if cleaned_up:
        sender.cleanup("late", *EDGE)
    sender.engine.result = -1
    sender.engine.may_write.set()
    assert lingering.wait(5)
    assert pool_in_use(receiver) == BLOCK
    lingered.set()
    assert eventually(lambda: pool_in_use(receiver) == 0)


def test_a_late_answer_that_the_key_is_gone_frees_the_buffer(rig):
    sender, receiver = rig.sender(), rig.receiver()
    metadata = offer(sender, "key", b"payload")
    assert pull(receiver, "key", metadata) == b"payload"
    shorten_timeouts(receiver, 0.2)
    with sender._local_buffers_lock:
        assert pull(receiver, "key", metadata) is None
        assert pool_in_use(receiver) == BLOCK
    assert eventually(lambda: pool_in_use(receiver) == 0)


def test_a_stalled_sender_cannot_drain_the_pool(rig):
    stalled, healthy, receiver = rig.sender(), rig.sender(), rig.receiver(2 * BLOCK)
    metadata = offer(stalled, "key", b"s" * BLOCK)
    shorten_timeouts(receiver, 0.2)
    with stalled._local_buffers_lock:
        for _ in range(3):
            assert pull(receiver, "key", metadata) is None
        del receiver._get_req_socket
        assert pull(receiver, "other", offer(healthy, "other", b"h" * BLOCK)) == b"h" * BLOCK


def test_the_pool_of_a_closed_receiver_outlives_a_write_in_flight(rig, monkeypatch):
    # pytest keeps log records, and the timeout's traceback leads to the pool.
    monkeypatch.setattr(engine_module.logger, "disabled", True)
    sender, receiver = rig.sender(), rig.receiver()
    time_out_in_mid_write(sender, receiver)
    tensor = weakref.ref(receiver.pool)
    receiver.close()
    # Keeps the scripted write out of memory that may be gone.
    sender.engine.result = -1
    gc.collect()
    assert tensor() is not None


def test_a_dead_sender_is_not_waited_for_and_holds_no_buffer(rig):
    receiver = rig.receiver()
    dead = {"source_host": "127.0.0.1", "source_port": free_port()}
    shorten_timeouts(receiver, 3600)
    results = []
    pulling = in_thread(
        lambda: results.extend(pull(receiver, "key", m) for m in (dead, dead | {"data_size": 1}))
    )
    pulling.join(10)
    assert results == [None, None]
    assert pool_in_use(receiver) == 0


def test_a_silent_sender_gets_the_full_wait_only_once(rig, silent_address):
    receiver = rig.receiver()
    shorten_timeouts(receiver, 0.1)
    assert pull(receiver, "key", silent_address) is None
    del receiver._get_req_socket
    shorten_timeouts(receiver, 3600)
    results = []
    in_thread(lambda: results.append(pull(receiver, "key", silent_address))).join(10)
    assert results == [None]


def test_a_sender_that_restarts_on_its_port_is_reached_again(rig):
    old, receiver = rig.sender(), rig.receiver()
    assert pull(receiver, "key", offer(old, "key", b"old")) == b"old"
    old.close()
    new = rig.sender(zmq_port=old.zmq_port)
    assert pull(receiver, "key", offer(new, "key", b"new")) == b"new"


def test_idle_connections_are_bounded(rig, monkeypatch):
    monkeypatch.setattr(lines, "MAX_IDLE_LINES", 2)
    receiver = rig.receiver()
    for sender in [rig.sender() for _ in range(4)]:
        assert pull(receiver, "key", offer(sender, "key", b"payload")) == b"payload"
    assert sum(not each.closed for each in receiver.zmq_ctx._sockets) == 2


# Closing.


@pytest.mark.parametrize("connected", [True, False])
def test_close_ends_a_get_that_is_waiting(rig, silent_address, connected):
    sender, receiver = rig.sender(), rig.receiver()
    sender.engine.may_write.clear()
    metadata = offer(sender, "key", b"payload") | ({} if connected else silent_address)
    results = []
    pulling = in_thread(lambda: results.append(pull(receiver, "key", metadata)))
    assert sender.engine.writing.wait(10) if connected else eventually(lambda: receiver.zmq_ctx._sockets)
    closing = in_thread(receiver.close)
    closing.join(10)
    pulling.join(10)
    assert not closing.is_alive()
    assert results == [None]


def test_a_sender_whose_port_is_taken_can_be_closed(rig, silent_address):
    with pytest.raises(RuntimeError, match="failed to bind") as failure:
        rig.sender(zmq_port=silent_address["source_port"])
    closing = in_thread(failure.traceback[-1].frame.f_locals["self"].close)
    closing.join(10)
    assert not closing.is_alive()


# Cleaning up.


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
