"""What merging the ranks' reports costs, against stock and as the ranks grow in number.

The real `KVOutputAggregator` merges the outputs of one step, with the patches and without, turn by
turn in one process. In a busy step every rank reports 8 sends and 8 loads; half of the ranks report
each transfer a step after the others. In a quiet step no rank has news. A figure is the best of
several rounds. Time is linear if a rank costs no more among 512 ranks than among 32.
"""

import importlib
import json
import os
import timeit

from kv_patches.verify.harness import host

RANKS = (2, 8, 32, 128, 512)
TRANSFERS = 8
ROUNDS = 15


def steps(ranks, busy):
    """Two steps, after which every transfer has finished."""
    from kv_patches.verify.harness.reports.stages import output

    def report(rank, step):
        names = {f"request-{(rank + step) % 2}-{index}" for index in range(TRANSFERS)} if busy else None
        return output(finished_sending=names, finished_recving=names)

    return [[report(rank, step) for rank in range(ranks)] for step in range(2)]


def seconds_per_step(contenders, aggregator_class, ranks, busy):
    outputs, aggregator = steps(ranks, busy), aggregator_class(ranks)
    own_reports = [step[0].kv_connector_output for step in outputs]

    def run(aggregate):
        for step, own in zip(outputs, own_reports, strict=True):
            step[0].kv_connector_output = own
            merged = aggregate(step).kv_connector_output
        assert len(merged.finished_recving or ()) == (2 * TRANSFERS if busy else 0)

    best, number = dict.fromkeys(contenders, float("inf")), max(4, 2048 // ranks)
    for _ in range(ROUNDS):
        for name, method in contenders.items():
            bound = method.__get__(aggregator, aggregator_class)
            seconds = timeit.timeit(lambda bound=bound: run(bound), number=number)
            best[name] = min(best[name], seconds / number / len(outputs))
    return best


def main():
    os.environ["KV_PATCHES"] = "1"
    host.prepare()
    module = importlib.import_module("vllm.distributed.kv_transfer.kv_connector.utils")
    patched = stock = vars(module.KVOutputAggregator)["aggregate"]
    while hasattr(stock, "__wrapped__"):
        stock = stock.__wrapped__
    assert stock is not patched

    print(f"{'step':6} {'ranks':>5} {'stock µs':>10} {'patched µs':>11} {'per rank':>9}")
    per_rank = {}
    for kind in ("quiet", "busy"):
        for ranks in RANKS:
            best = seconds_per_step(
                {"stock": stock, "patched": patched}, module.KVOutputAggregator, ranks, kind == "busy"
            )
            stock_us, patched_us = best["stock"] * 1e6, best["patched"] * 1e6
            per_rank[kind, ranks] = patched_us / ranks
            print(f"{kind:6} {ranks:5} {stock_us:10.1f} {patched_us:11.1f} {per_rank[kind, ranks]:9.2f}")
    figures = [
        {
            "name": f"Aggregation per rank, 512 ranks over 32, {kind} step",
            "ratio": round(per_rank[kind, 512] / per_rank[kind, 32], 3),
            "target": 1.25,
            "better": "lower",
        }
        for kind in ("quiet", "busy")
    ]
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
