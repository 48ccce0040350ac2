"""10,000 transfers, and 2,500 aborts among them, leave every process as it was."""

import random

import pytest

from tests.e2e.omni_connectors.peers import engine_peer, settles, shm_peer

REQUESTS = 12_500
BATCH = 100
WARM_UP_BATCHES = 4
# Mooncake opens up to four connections to each peer, and the receiver one for each concurrent pull,
# as the load happens to need them. Each costs a descriptor or two, once.
LAZY_DESCRIPTORS = 24


def run_batch(sender, receiver, names, chance):
    payloads = {f"{name}_0_0": chance.randbytes(chance.randint(1, 20_000)) for name in names}
    payloads = {key: {"data": data} if chance.random() < 0.5 else data for key, data in payloads.items()}
    chance.shuffle(names)
    tenth = len(names) // 10
    before_put, unread, read = names[:tenth], names[tenth : 2 * tenth], names[2 * tenth :]

    sender.abort(before_put)
    stored = dict(zip(payloads, sender.put_all(payloads), strict=True))
    sender.abort(unread)
    address = vars(sender).get("address")
    wanted = [(f"{name}_0_0", chance.choice([address, stored[f"{name}_0_0"][2]])) for name in read]
    gone = [(f"{name}_0_0", address) for name in before_put + unread]
    assert receiver.get_all(wanted + gone) == [payloads[key] for key, _ in wanted] + [None] * len(gone)


def tables(peer):
    footprint = peer.footprint()
    # The receiver's open connections, which are counted with the descriptors.
    return {
        name: size
        for name, size in footprint.items()
        if name not in ("descriptors", "SenderConnections._idle")
    }


@pytest.mark.parametrize("transport", ["transfer engine", "shared memory"])
def test_soak_leaves_nothing_behind(patched, files, transport):
    if transport == "shared memory":
        peers = receiver, *senders = [shm_peer(patched) for _ in range(3)]
    else:
        peers = receiver, *senders = [engine_peer(patched, role) for role in ("receiver", "sender", "sender")]
    empty = [tables(peer) for peer in peers]
    chance = random.Random(0)

    def run(batches):
        for batch in batches:
            names = [f"{files.tag}-{batch}-{index}" for index in range(BATCH)]
            run_batch(senders[batch % 2], receiver, names, chance)

    run(range(-WARM_UP_BATCHES, 0))
    warm = [peer.footprint()["descriptors"] for peer in peers]
    run(range(REQUESTS // BATCH))

    assert files() == []
    assert settles(lambda: [tables(peer) for peer in peers], empty) == empty
    growth = [peer.footprint()["descriptors"] - count for peer, count in zip(peers, warm, strict=True)]
    print(f"descriptors: {warm} after warming up, and {growth} more at the end")
    if transport == "transfer engine":
        assert [peer.pool_in_use() for peer in peers] == [0, 0, 0]
    assert max(growth) <= (LAZY_DESCRIPTORS if transport == "transfer engine" else 0)
