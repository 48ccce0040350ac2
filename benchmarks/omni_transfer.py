"""Pulls of 1 to 15 MB from 1, 2 and 4 senders: patched, stock, and the bare Mooncake engine.

    tools/loopback python -m benchmarks.omni_transfer        (where vllm-omni 0.26.0 is installed)

Every sender and receiver is a process of its own, and the bytes go through Mooncake over TCP. The
payloads are in the senders' pools before the clock starts.

- patched, stock: the receiver has one thread for each sender, which calls `get` with full metadata
  and releases the buffer. The connector's log line for each pull is written, to /dev/null.
- bare: each sender calls `batch_transfer_sync_write` in a loop, on addresses that it knows already.
  There is no request and no reply.
- asked: the bare engine again, with one ZMQ request and reply around each write and nothing else.
  That is the least that a connector with vllm-omni's wire protocol has to do.

They take turns in a rotating order. A case's ratio is the median of its rounds' ratios of throughput.
The targets: the geometric mean of the nine cases is at least 0.95 of bare, and no case is below 0.9 of
stock.

Bare and stock wait in Mooncake's blocking write, which keeps a core busy. With MC_FORCE_TCP set, as it is
here, `omni.spinning-sender` sleeps instead, and that is why patched can pass them where cores are few. A
host with a free core for each write has not been measured.

Small pulls from one sender overlap with nothing. Each waits for its request and reply, which bare does
not send, and for the hand-offs between the engine's listener and its thread pool. So the last rows show
the 1 MB pull from one sender beside asked too, with no target.
"""

import contextlib
import itertools
import json
import operator
import os
import statistics

from tests.e2e.omni_connectors.peers import Nursery

MB = 1_000_000
SIZES_MB = (1, 4, 15)
SENDERS = (1, 2, 4)
CASES = list(itertools.product(SENDERS, SIZES_MB))
ROUNDS = 30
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
        self.receiver, *self.senders = (nursery.peer() for _ in range(1 + max(SENDERS)))
        self.session, self.base = self.receiver.open_bare(POOL_MIB)
        for sender in self.senders:
            sender.open_bare(POOL_MIB)

    def seconds(self, senders, size, count):
        for index, sender in enumerate(self.senders[:senders]):
            sender.begin("write_bare", self.session, self.base + index * size, size, count)
        starts, ends = zip(*(sender.finish() for sender in self.senders[:senders]), strict=True)
        return max(ends) - min(starts)


class Asked(Bare):
    def __init__(self, nursery):
        super().__init__(nursery)
        self.ports = [sender.serve_bare() for sender in self.senders]

    def seconds(self, senders, size, count):
        targets = {port: self.base + index * size for index, port in enumerate(self.ports[:senders])}
        return self.receiver.ask_bare(targets, self.session, size, count)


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


def describe(senders, size_mb):
    return f"{size_mb} MB from {senders} sender{'s' * (senders > 1)}"


def main():
    ratios = {"stock": [], "bare": [], "asked": []}
    with (
        contextlib.closing(Nursery("omni", os.devnull)) as patched,
        contextlib.closing(Nursery("0", os.devnull)) as stock,
    ):
        contenders = {"patched": Connectors(patched), "stock": Connectors(stock)}
        contenders |= {"bare": Bare(stock), "asked": Asked(stock)}
        print(f"{'':14}{'GB/s':^36}{'patched, as a ratio of':^27}")
        print("senders     MB", *(f"{name:>8}" for name in (*contenders, *ratios)))
        for senders, size_mb in CASES:
            rates = measure(contenders, senders, size_mb)
            for name, found in ratios.items():
                found.append(statistics.median(map(operator.truediv, rates["patched"], rates[name])))
            row = [*map(statistics.median, rates.values()), *(found[-1] for found in ratios.values())]
            print(f"{senders:7}{size_mb:7}", *(f"{figure:8.2f}" for figure in row), flush=True)
    worst, small = ratios["stock"].index(min(ratios["stock"])), CASES.index((1, 1))
    figures = [
        ("Omni pulls over bare Mooncake", statistics.geometric_mean(ratios["bare"]), 0.95),
        ("Omni pulls over stock", statistics.geometric_mean(ratios["stock"]), None),
        (f"Omni pulls over stock, worst: {describe(*CASES[worst])}", ratios["stock"][worst], 0.9),
        (f"Omni pulls over bare, {describe(*CASES[small])}", ratios["bare"][small], None),
        (f"Omni pulls over bare with a request, {describe(*CASES[small])}", ratios["asked"][small], None),
    ]
    rows = [
        {"name": name, "ratio": round(ratio, 3), "target": target, "better": "higher"}
        for name, ratio, target in figures
    ]
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
