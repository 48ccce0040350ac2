"""Peers that are stale, frozen or dead, through the real Mooncake."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.omni_connectors.peers import engine_peer, settles

BLOCK = 4096
PAYLOAD = b"p" * 15_000_000


def connect(sender, receiver):
    assert receiver.get("first", sender.put("first", b"connects")[2]) == b"connects"


def test_a_patched_sender_keeps_within_a_stock_receivers_buffer(patched, stock):
    sender, receiver = engine_peer(patched, "sender"), engine_peer(stock, "receiver")
    for key in ("gap", "neighbour"):
        receiver.get_and_keep(key, sender.put(key, b"n" * BLOCK)[2])
    receiver.read_kept("gap")
    _, _, old = sender.put("key", b"1" * BLOCK)
    _, _, new = sender.put("key", b"2" * 2 * BLOCK)
    refused = receiver.get("key", old)
    assert receiver.read_kept("neighbour") == b"n" * BLOCK
    assert refused is None
    assert receiver.get("key", new) == b"2" * 2 * BLOCK


@pytest.mark.parametrize("kind", ["patched", "stock"])
def test_a_frozen_senders_late_write_harms_nobody(request, patched, kind):
    frozen = engine_peer(request.getfixturevalue(kind), "sender")
    healthy, receiver = engine_peer(patched, "sender"), engine_peer(patched, "receiver")
    connect(frozen, receiver)
    _, _, late = frozen.put("late", b"L" * BLOCK)
    frozen.freeze()
    receiver.shorten_timeouts(0.5)
    assert receiver.get("late", late) is None
    receiver.restore_timeouts()
    receiver.get_and_keep("other", healthy.put("other", b"o" * BLOCK)[2])
    frozen.signal(signal.SIGCONT)
    assert settles(frozen.pool_in_use, 0) == 0
    assert receiver.read_kept("other") == b"o" * BLOCK
    assert settles(receiver.pool_in_use, 0) == 0
    assert receiver.get("again", frozen.put("again", b"awake")[2]) == b"awake"


def test_dead_and_frozen_senders_cost_only_their_own_pulls(patched):
    receiver = engine_peer(patched, "receiver")
    senders = dead, frozen, _, _ = [engine_peer(patched, "sender") for _ in range(4)]
    for sender in senders:
        connect(sender, receiver)
    for rank, sender in enumerate(senders):
        sender.put("key", {"rank": rank})
    dead.kill()
    frozen.freeze()
    wanted = [("key", sender.address) for sender in senders]
    assert receiver.get_all(wanted) == [None, None, {"rank": 2}, {"rank": 3}]
    assert receiver.pool_in_use() == 0
    receiver.call("close")


@pytest.mark.parametrize("role", ["receiver", "sender"])
def test_a_sender_that_dies_in_mid_pull_ends_the_wait_and_gives_the_buffer_back(patched, role):
    sender, receiver = engine_peer(patched, "sender"), engine_peer(patched, role)
    connect(sender, receiver)
    _, _, metadata = sender.put("key", b"payload")
    sender.freeze()
    receiver.shorten_timeouts(3600)
    receiver.begin("get", "key", metadata)
    assert settles(lambda: has_unread_request(sender), True)
    sender.kill()
    assert receiver.finish() is None
    assert settles(receiver.pool_in_use, 0) == 0
    connect(engine_peer(patched, "sender"), receiver)
    if role == "sender":
        connect(receiver, engine_peer(patched, "receiver"))


def has_unread_request(sender):
    """Each line has a socket's local address, and then its queues as SENDING:UNREAD, all in hex."""
    sockets = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
    port = f":{sender.address['source_port']:04X}"
    return any(fields[1].endswith(port) and int(fields[4].partition(":")[2], 16) for fields in sockets)


def write_to_a_frozen_receiver(sender, receiver):
    """Starts a pull that is too large for the sockets' buffers, and freezes its receiver."""
    connect(sender, receiver)
    _, _, metadata = sender.put("key", PAYLOAD)
    sender.freeze()
    receiver.begin("get", "key", metadata)
    assert settles(lambda: has_unread_request(sender), True)
    receiver.freeze()
    sender.signal(signal.SIGCONT)
    assert settles(sender.writing, True)


def test_a_sender_sleeps_while_its_receiver_is_frozen(patched):
    sender, receiver = engine_peer(patched, "sender"), engine_peer(patched, "receiver")
    write_to_a_frozen_receiver(sender, receiver)
    assert settles(sender.thread_states, {"S"}, seconds=5) == {"S"}
    assert sender.writing()
    receiver.signal(signal.SIGCONT)
    assert receiver.finish() == PAYLOAD


def test_a_write_of_several_regions_ends_with_the_last(patched):
    sender, receiver = engine_peer(patched, "sender"), engine_peer(patched, "receiver")
    connect(sender, receiver)
    sender.fill_pool(1)
    receiver.fill_pool(0)
    lengths = [BLOCK, len(PAYLOAD)]
    assert sender.write_regions(*receiver.pool_address(), lengths) == 0
    sender.fill_pool(2)
    assert settles(lambda: receiver.count_in_pool(1), sum(lengths), seconds=5) == sum(lengths)


def test_a_write_to_a_receiver_that_dies_fails_and_can_be_pulled_again(patched):
    sender, receiver = engine_peer(patched, "sender"), engine_peer(patched, "receiver")
    write_to_a_frozen_receiver(sender, receiver)
    receiver.kill()
    assert not settles(sender.writing, False)
    assert engine_peer(patched, "receiver").get("key", sender.address) == PAYLOAD


def test_the_patches_reach_a_diffusion_worker(patched):
    result = subprocess.run(
        [sys.executable, "-m", "tests.e2e.omni_connectors.diffusion_worker"],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "the worker pulled from rank 1" in result.stdout, result.stdout + result.stderr
