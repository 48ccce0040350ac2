"""A tensor's unequal shards cross from N processes to one, and are put together again."""

import importlib.util
import socket
import subprocess
from pathlib import Path

import pytest

from tests.e2e.omni_connectors.peers import engine_peer, settles, shm_peer
from tests.e2e.server import free_port

np = pytest.importorskip("numpy")

COUNTS = range(1, 9)


def split(count):
    """The shards grow with the rank, and their sizes are no multiples of the pool's blocks."""
    rows = np.cumsum([101 + 67 * rank for rank in range(count)])
    tensor = np.random.default_rng(count).standard_normal((rows[-1], 333), dtype=np.float32)
    return tensor, np.split(tensor, rows[:-1])


def join_bytes(parts):
    return np.frombuffer(b"".join(parts), np.float32).reshape(-1, 333)


def test_transfer_engine_gathers_from_1_to_8_senders(patched):
    receiver = engine_peer(patched, "receiver")
    senders = [engine_peer(patched, "sender") for _ in range(max(COUNTS))]
    for rank, sender in enumerate(senders):
        receiver.call("update_sender_info", *sender.address.values(), sender_rank=rank)
    for count in COUNTS:
        tensor, shards = split(count)
        for way in ("full", "address", "rank"):
            wanted = []
            for rank, shard in enumerate(shards):
                # Every rank uses the same key, so only the metadata tells the shards apart.
                _, _, full = senders[rank].put_tensor("request", shard)
                ways = {"full": full, "address": senders[rank].address, "rank": {"sender_rank": rank}}
                wanted.append(("request", ways[way]))
            assert np.array_equal(join_bytes(receiver.get_all(wanted)), tensor), (count, way)
    assert [peer.pool_in_use() for peer in (receiver, *senders)] == [0] * 9


def gather_by_key(receiver, senders, tag):
    for count in COUNTS:
        tensor, shards = split(count)
        keys = [f"{tag}n{count}_0_0_{rank}_0" for rank in range(count)]
        for sender, key, shard in zip(senders, keys, shards, strict=False):
            assert sender.put_tensor(key, shard)[0]
        # The engine passes the transfer engine's metadata whichever connector it has.
        address = {"source_host": "127.0.0.1", "source_port": 1}
        assert np.array_equal(np.concatenate(receiver.get_all([(key, address) for key in keys])), tensor)


def test_shared_memory_gathers_from_1_to_8_senders(patched, files):
    gather_by_key(shm_peer(patched), [shm_peer(patched) for _ in COUNTS], files.tag)
    assert files() == []


@pytest.fixture
def store_peer(patched):
    binary = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
    port = free_port()
    command = [binary, "--rpc_address=127.0.0.1", f"--rpc_port={port}", f"--metrics_port={free_port()}"]

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def start():
        peer = patched.peer()
        sizes = {"segment": 16 << 20, "localbuf": 64 << 20}
        peer.open(
            "MooncakeStoreConnector",
            {"master": f"127.0.0.1:{port}", "metadata_server": "P2PHANDSHAKE", **sizes},
        )
        return peer

    with subprocess.Popen(command) as master:
        try:
            assert settles(listening, True, 30)
            yield start
        finally:
            master.kill()


def test_store_gathers_from_1_to_8_senders(store_peer):
    gather_by_key(store_peer(), [store_peer() for _ in COUNTS], "request")


def test_a_put_that_the_real_store_has_no_room_for_fails(store_peer):
    peer = store_peer()
    assert peer.put("large", bytes(32 << 20)) == (False, 0, None)
    assert peer.put("small", {"a": 1})[0]
    assert peer.get("small") == {"a": 1}


@pytest.mark.parametrize("order", [1, -1], ids=["patched sender", "patched receiver"])
def test_patched_and_stock_peers_work_together(patched, stock, files, order):
    sending, receiving = (patched, stock)[::order]
    sender, receiver = engine_peer(sending, "sender"), engine_peer(receiving, "receiver")
    receiver.call("update_sender_info", *sender.address.values())
    ways = [None]
    if receiving is patched:
        receiver.call("update_sender_info", *sender.address.values(), sender_rank=1)
        ways += [sender.address, {"sender_rank": 1}]
    for payload in (np.random.default_rng(0).bytes(1_000_001), {"codes": [1, 2, 3]}):
        assert receiver.get("key", sender.put("key", payload)[2]) == payload
        for metadata in ways:
            assert receiver.get("key", metadata) is None
            sender.put("key", payload)
            assert receiver.get("key", metadata) == payload
    assert sender.pool_in_use() == receiver.pool_in_use() == 0

    sender, receiver = shm_peer(sending), shm_peer(receiving)
    assert receiver.get(files.tag, sender.put(files.tag, {"by": "handle"})[2]) == {"by": "handle"}
    sender.put(files.tag, {"by": "key"})
    assert receiver.get(files.tag) == {"by": "key"}
    assert files() == []
