import gc
import socket
import threading
import time
import weakref

import pytest

pytest.importorskip("vllm_omni")


from kv_patches.omni.connectors import connections, failed_pulls
from kv_patches.verify.harness.omni_connectors import (
    EDGE,
    ScriptedEngine,
    address_of,
    engine_module,
    eventually,
    free_port,
    in_thread,
    pool_in_use,
    shorten_timeouts,
)
from tests.ut.omni.connectors.transfers import BLOCK, offer, pull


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


def test_a_timed_out_buffer_is_held_until_the_sender_is_done(rig):
    sender, receiver = rig.sender(), rig.receiver()
    time_out_in_mid_write(sender, receiver)
    assert pool_in_use(receiver) == BLOCK
    sender.engine.may_write.set()
    assert eventually(lambda: pool_in_use(receiver) == 0)


@pytest.mark.parametrize("role", ["receiver", "sender"])
def test_a_write_that_lands_after_its_error_finds_its_path_closed_and_other_pulls_go_on(
    rig, monkeypatch, role
):
    """A middle stage that streams chunks gets and puts through one connector, whose role is `sender`."""
    monkeypatch.setattr(failed_pulls, "LINGER_S", 0)
    stalled, slow, receiver = rig.sender(), rig.sender(), getattr(rig, role)()
    time_out_in_mid_write(stalled, receiver)
    slow.engine.may_write.clear()
    metadata, results, opened = offer(slow, "slow", b"s" * BLOCK), [], max(ScriptedEngine._open)
    pulling = in_thread(lambda: results.append(pull(receiver, "slow", metadata)))
    assert slow.engine.writing.wait(10)
    stalled.engine.result = -1
    stalled.engine.may_write.set()
    assert eventually(lambda: max(ScriptedEngine._open) > opened or pool_in_use(receiver) == BLOCK)
    slow.engine.may_write.set()
    pulling.join(10)
    assert results == [b"s" * BLOCK]
    assert eventually(lambda: pool_in_use(receiver) == 0)
    buffer, _ = receiver.get(*EDGE, "next", offer(slow, "next", b"n" * BLOCK))
    stalled.engine.late.pop()()
    assert buffer.to_bytes() == b"n" * BLOCK
    if role == "sender":
        assert pull(rig.receiver(), "onward", offer(receiver, "onward", b"payload")) == b"payload"


def test_a_buffer_is_held_until_a_second_engine_starts(rig, monkeypatch):
    sender, receiver, held = rig.sender(), rig.receiver(), []
    time_out_in_mid_write(sender, receiver)
    monkeypatch.setattr(ScriptedEngine, "initialize", lambda *_: -1 if len(held) < 2 else 0)
    monkeypatch.setattr(failed_pulls, "_linger", lambda: held.append(pool_in_use(receiver)))
    sender.engine.result = -1
    sender.engine.may_write.set()
    assert eventually(lambda: pool_in_use(receiver) == 0)
    assert (held, sender.engine.late.pop()()) == ([BLOCK, BLOCK], -1)


def test_a_sender_whose_engine_for_pulls_does_not_start_pulls_through_its_own(rig, monkeypatch):
    sender, middle = rig.sender(), rig.sender()
    monkeypatch.setattr(ScriptedEngine, "initialize", lambda *_: -1)
    assert pull(middle, "key", offer(sender, "key", b"payload")) == b"payload"


def test_a_busy_sender_with_a_held_buffer_has_the_pulls_whole_time_to_answer(rig):
    sender, receiver = rig.sender(), rig.receiver()
    time_out_in_mid_write(sender, receiver)
    answer_slowly(sender)
    shorten_timeouts(receiver, 0.1)
    assert pull(receiver, "key", offer(sender, "key", b"payload")) is None
    del receiver._get_req_socket
    stalled, sender.engine.may_write = sender.engine.may_write, threading.Event()
    sender.engine.may_write.set()
    assert pull(receiver, "key", offer(sender, "key", b"payload")) == b"payload"
    stalled.set()


@pytest.mark.parametrize("cleaned_up", [False, True])
@pytest.mark.parametrize("transport", ["ascend", "NVLink"])
def test_a_write_whose_path_cannot_be_closed_never_lands_in_another_payload(
    rig, monkeypatch, log, transport, cleaned_up
):
    monkeypatch.setattr(failed_pulls, "LINGER_S", 0)
    if transport == "NVLink":
        monkeypatch.setenv("MC_INTRANODE_NVLINK", "1")
    sender, receiver = rig.sender(), rig.receiver(protocol="ascend" if transport == "ascend" else "rdma")
    time_out_in_mid_write(sender, receiver)
    if cleaned_up:
        sender.cleanup("late", *EDGE)
    sender.engine.result = -1
    sender.engine.may_write.set()
    assert eventually(lambda: pool_in_use(receiver) == 0 or "stay out of use" in log.text)
    sender.engine.result = 0
    buffer, _ = receiver.get(*EDGE, "next", offer(sender, "next", b"n" * BLOCK))
    assert sender.engine.late.pop()() == 0
    assert buffer.to_bytes() == b"n" * BLOCK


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


def answer_slowly(sender):
    """Every query takes longer than the wait that a silent sender gets."""
    answer = sender._handle_query_request
    sender._handle_query_request = lambda *args: (time.sleep(0.4), answer(*args))


def test_a_sender_that_stalled_once_and_stays_slow_is_reached_again(rig):
    sender, receiver = rig.sender(), rig.receiver()
    offer(sender, "key", b"payload")
    answer_slowly(sender)
    shorten_timeouts(receiver, 0.1)
    assert pull(receiver, "key", address_of(sender)) is None
    del receiver._get_req_socket
    assert eventually(lambda: pull(receiver, "key", address_of(sender)) == b"payload")


def test_a_slow_sender_that_starts_late_gets_the_full_wait(rig):
    receiver, port = rig.receiver(), free_port()
    assert pull(receiver, "key", {"source_host": "127.0.0.1", "source_port": port}) is None
    sender = rig.sender(zmq_port=port)
    offer(sender, "key", b"payload")
    answer_slowly(sender)
    assert pull(receiver, "key", address_of(sender)) == b"payload"


def test_a_sender_that_restarts_on_its_port_is_reached_again(rig):
    old, receiver = rig.sender(), rig.receiver()
    assert pull(receiver, "key", offer(old, "key", b"old")) == b"old"
    old.close()
    new = rig.sender(zmq_port=old.zmq_port)
    assert pull(receiver, "key", offer(new, "key", b"new")) == b"new"


def test_idle_connections_are_bounded(rig, monkeypatch):
    monkeypatch.setattr(connections, "MAX_IDLE_CONNECTIONS", 2)
    receiver = rig.receiver()
    for sender in [rig.sender() for _ in range(4)]:
        assert pull(receiver, "key", offer(sender, "key", b"payload")) == b"payload"
    assert sum(not each.closed for each in receiver.zmq_ctx._sockets) == 2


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


def test_a_write_that_fails_at_once_cannot_land_in_the_next_payload(rig):
    """Bytes that the sender has given to its socket still arrive."""
    sender, receiver = rig.sender(), rig.receiver()
    sender.engine.result = -1
    assert pull(receiver, "late", offer(sender, "late", b"L" * BLOCK)) is None
    assert eventually(lambda: pool_in_use(receiver) == 0)
    sender.engine.result = 0
    buffer, _ = receiver.get(*EDGE, "next", offer(sender, "next", b"n" * BLOCK))
    sender.engine.late.pop()()
    assert buffer.to_bytes() == b"n" * BLOCK
