"""Time and descriptors of the planner beside vllm-ascend's own, on layouts that stock gets right.

Run it in a vllm-ascend environment: `python -m benchmarks.dcp_planning`.

Time is that of `start_load_kv` on one decode rank, up to its tasks being queued, with the parameter checks.
Both contenders get the same requests, in turns, and each figure is the best of the rounds. Every request
has an id of its own, so the choice of prefill ranks varies as in a server. Blocks have 128 tokens, and
their ids descend, as the engine hands them out once its pool has been used.

Growth is the time per token at 1,000,000 tokens over that at 100,000: 1 is linear.

Descriptors are those that the real receiving thread gives to Mooncake. The fewest possible is counted
from the bytes themselves, by joining every two descriptors that are adjacent on both sides.
"""

import inspect
import json
import math
import os
import time
from functools import partial

from kv_patches.dcp.layout import Layout
from kv_patches.verify.harness import host

TOKENS = {1_000: 1.25, 10_000: 1.0, 100_000: 1.0, 1_000_000: 1.0}
"""Each length has its target. The checks of a request take the same time for a short prompt."""
ROUNDS = 11


def cases():
    from kv_patches.verify.harness.dcp.caches import Model

    mla = Model(kernel_size=128)
    return [
        (mla, Layout(4), Layout(4)),
        (mla, Layout(8), Layout(2)),
        (mla, Layout(16), Layout(4)),
        (Model(heads=8, kernel_size=128), Layout(4), Layout(2)),
        (Model(state=True, kernel_size=128), Layout(8), Layout(2)),
        (mla, Layout(8, 8), Layout(8, 8)),
        (mla, Layout(8, 8), Layout(2, 2)),
        (mla, Layout(8, 4), Layout(1)),
    ]


def requests(deployment, tokens, count):
    params = deployment.hand_off(tokens, "descending", fill=False)
    tables = deployment.tables(deployment.decode, tokens, "descending")
    ids = (f"{params['remote_request_id']}-{index}" for index in range(count))
    return [deployment.admit(params | {"remote_request_id": each}, tokens, 0, tables) for each in ids]


def seconds_per_request(start, batch):
    began = time.thread_time()
    for metadata in batch:
        start(metadata)
    return (time.thread_time() - began) / len(batch)


def descriptors(thread, tasks):
    """How many the tasks make, and the fewest that could move the same bytes."""
    copies = []
    thread.engine.batch_transfer_sync_read = lambda session, *columns: (
        copies.extend(zip(*columns, strict=True)) or 0
    )
    for task in tasks:
        thread._transfer_kv_cache_all_groups(task)
    ends = {(local + length, remote + length) for local, remote, length in copies}
    return len(copies), sum((local, remote) not in ends for local, remote, _ in copies)


def measure(deployment, tokens):
    worker = deployment.decode.ranks[0].worker
    thread, queued = worker.kv_recv_thread, []
    contenders = {
        "stock": partial(inspect.unwrap(type(worker).start_load_kv), worker),
        "patched": lambda metadata: worker.start_load_kv(metadata),
    }
    best, counts = dict.fromkeys(contenders, math.inf), {}
    thread.request_queue.put = queued.append
    for _ in range(ROUNDS):
        batch = requests(deployment, tokens, max(2, min(50, 1_000_000 // tokens)))
        for name, start in contenders.items():
            best[name] = min(best[name], seconds_per_request(start, batch))
            queued.clear()
    for name, start in contenders.items():
        start(batch[0])
        counts[name] = descriptors(thread, queued)
        queued.clear()
    del thread.request_queue.put
    return best, counts


def main():
    os.environ.update(KV_PATCHES="dcp", VLLM_LOGGING_LEVEL="ERROR")
    host.prepare()
    from kv_patches.verify.harness.dcp.deployment import deploy

    worst = dict.fromkeys(TOKENS, 0.0)
    growth = excess = of_stock = 0.0
    print(f"{'':41}{'':>10}{'planning, µs':>24}{'descriptors':>26}")
    print(
        f"{'layout':41}{'tokens':>10}{'stock':>8}{'patched':>9}{'ratio':>7}{'stock':>9}{'patched':>9}{'fewest':>8}"
    )
    for model, prefill, decode in cases():
        with deploy(model, prefill, decode, blocks=16) as deployment:
            if faults := deployment.transfer(1000).faults:
                raise SystemExit(f"{model}, {prefill} to {decode}: {faults}")
            # No bytes move from here on, so block ids may lie beyond the tensors.
            deployment.blocks = 8000
            times = {}
            for tokens in TOKENS:
                best, counts = measure(deployment, tokens)
                times[tokens], ratio = best["patched"], best["patched"] / best["stock"]
                (stock, _), (patched, fewest) = counts["stock"], counts["patched"]
                worst[tokens] = max(worst[tokens], ratio)
                excess, of_stock = max(excess, patched / fewest), max(of_stock, patched / stock)
                print(
                    f"{f'{model}, {prefill} -> {decode}':41}{tokens:>10,}{best['stock'] * 1e6:>8.0f}"
                    f"{best['patched'] * 1e6:>9.0f}{ratio:>7.2f}{stock:>9,}{patched:>9,}{fewest:>8,}"
                )
            growth = max(growth, times[1_000_000] / times[100_000] / 10)

    results = [
        (f"DCP planning time over stock's, {tokens:,} tokens", worst[tokens], target)
        for tokens, target in TOKENS.items()
    ]
    results += [
        ("Growth of DCP planning time over linear", growth, 1.25),
        ("DCP descriptors over the fewest possible", excess, 1.0),
        ("DCP descriptors over stock's", of_stock, 1.0),
    ]
    rows = [
        {"name": name, "ratio": round(ratio, 3), "target": target, "better": "lower"}
        for name, ratio, target in results
    ]
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
