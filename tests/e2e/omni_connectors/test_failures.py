"""Senders that are stale, frozen or dead, through the real Mooncake."""

import signal
import subprocess
import sys

import pytest

from tests.e2e.omni_connectors.peers import engine_peer, settles

BLOCK = 4096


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
    assert receiver.get("first", frozen.put("first", b"connects")[2]) == b"connects"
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
        assert receiver.get("first", sender.put("first", b"connects")[2]) == b"connects"
    for rank, sender in enumerate(senders):
        sender.put("key", {"rank": rank})
    dead.kill()
    frozen.freeze()
    wanted = [("key", sender.address) for sender in senders]
    assert receiver.get_all(wanted) == [None, None, {"rank": 2}, {"rank": 3}]
    assert receiver.pool_in_use() == 0
    receiver.call("close")


def test_a_sender_that_dies_in_mid_pull_ends_the_wait(patched):
    sender, receiver = engine_peer(patched, "sender"), engine_peer(patched, "receiver")
    assert receiver.get("first", sender.put("first", b"connects")[2]) == b"connects"
    _, _, metadata = sender.put("key", b"payload")
    sender.freeze()
    receiver.shorten_timeouts(3600)
    receiver.begin("get", "key", metadata)
    sender.kill()
    assert receiver.finish() is None


def test_the_patches_reach_a_diffusion_worker(patched):
    result = subprocess.run(
        [sys.executable, "-m", "tests.e2e.omni_connectors.diffusion_worker"],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "the worker pulled from rank 1" in result.stdout, result.stdout + result.stderr
