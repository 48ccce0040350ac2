"""Pulls of 1 to 15 MB from 1, 2 and 4 senders: patched, stock, and the bare Mooncake engine.

    tools/loopback python -m benchmarks.omni_transfer        (where vllm-omni 0.26.0 is installed)

Every sender and receiver is a process of its own, and the bytes go through Mooncake over TCP. The
payloads are in the senders' pools before the clock starts.

- patched, stock: the receiver has one thread for each sender, which calls `get` with full metadata
  and releases the buffer. The connector's log line for each pull is written, to /dev/null.
- bare: each sender calls `batch_transfer_sync_write` in a loop, on addresses that it knows already.
  There is no request and no reply, so this is a ceiling that no connector can reach.

The three take turns in a rotating order. A ratio is the median of the rounds' ratios of throughput,
and a headline figure is the geometric mean of the ratios of all cases.
"""

import contextlib
import json
import os
import statistics

from tests.e2e.omni_connectors.peers import Nursery

MB = 1_000_000
SIZES_MB = (1, 4, 15)
SENDERS = (1, 2, 4)
ROUNDS = 15
MB_PER_ROUND = 60
POOL_MIB = 64


class Connectors:
    def __init__(self, nursery):
        self.receiver, *self.senders = (nursery.peer() for _ in range(1 + max(SENDERS)))
        self.receiver.open_engine("receiver", POOL_MIB)
        for sender in self.senders:
            sender.open_engine("sender", POOL_MIB)

    def seconds(self, senders, size, count):
        return self.receiver.pull([sender.offer(size, count) for sender in self.senders[:senders]])


class Bare:
    def __init__(self, nursery):
        receiver, *self.senders = (nursery.peer() for _ in range(1 + max(SENDERS)))
        self.session, self.base = receiver.open_bare(POOL_MIB)
        for sender in self.senders:
            sender.open_bare(POOL_MIB)

    def seconds(self, senders, size, count):
        for index, sender in enumerate(self.senders[:senders]):
            sender.begin("write_bare", self.session, self.base + index * size, size, count)
        starts, ends = zip(*(sender.finish() for sender in self.senders[:senders]), strict=True)
        return max(ends) - min(starts)


def measure(contenders, senders, size_mb):
    """Each contender's GB/s in each round. The first round warms up, and is dropped."""
    count = MB_PER_ROUND // (senders * size_mb)
    rates = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(1 + ROUNDS):
        for name in order:
            seconds = contenders[name].seconds(senders, size_mb * MB, count)
            rates[name].append(senders * count * size_mb / 1000 / seconds)
        order.append(order.pop(0))
    return {name: rounds[1:] for name, rounds in rates.items()}


def main():
    with (
        contextlib.closing(Nursery("omni", os.devnull)) as patched,
        contextlib.closing(Nursery("0", os.devnull)) as stock,
    ):
        contenders = {"patched": Connectors(patched), "stock": Connectors(stock), "bare": Bare(stock)}
        ratios = {"stock": [], "bare": []}
        print("senders  MB  patched GB/s  stock GB/s  bare GB/s  patched/stock  patched/bare")
        for senders in SENDERS:
            for size_mb in SIZES_MB:
                rates = measure(contenders, senders, size_mb)
                for name, found in ratios.items():
                    found.append(
                        statistics.median(a / b for a, b in zip(rates["patched"], rates[name], strict=True))
                    )
                ours, theirs, bare = map(statistics.median, rates.values())
                print(
                    f"{senders:7} {size_mb:3} {ours:13.2f} {theirs:11.2f} {bare:10.2f} "
                    f"{ratios['stock'][-1]:14.2f} {ratios['bare'][-1]:13.2f}",
                    flush=True,
                )
    figures = [
        ("omni pulls / stock", statistics.geometric_mean(ratios["stock"]), 1.0),
        ("omni pulls / bare Mooncake", statistics.geometric_mean(ratios["bare"]), 0.8),
        ("omni pulls / bare Mooncake, worst case", min(ratios["bare"]), 0.8),
    ]
    print(
        json.dumps(
            [{"name": n, "ratio": round(r, 3), "target": t, "better": "higher"} for n, r, t in figures]
        )
    )


if __name__ == "__main__":
    main()
