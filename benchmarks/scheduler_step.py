"""The cost of the patches in the scheduler, with every patch on.

Step: a stock and a patched scheduler run the same decoding requests in one process, on a `kv_both`
connector with async scheduling. They take turns, step by step, and each `schedule` plus
`update_from_output` is timed in CPU time. The figure is the median of the pairwise ratios.

Memory: requests go through a starved patched server in the simulation, with preemptions, aborts, loads and
hand-offs. The figure is the growth of Python's count of allocated blocks for each request, from the
1,000th request to the 5,000th. A leak of one object for each request would give 1.

Off: the time to import the entry module and call it with KV_PATCHES unset, in a fresh process.
"""

import gc
import json
import logging
import os
import statistics
import subprocess
import sys
import time
from collections import deque
from unittest import mock

from kv_patches.verify.harness import host

STEPS = {256: 240, 2560: 32}


class Decoding:
    def __init__(self, running):
        from kv_patches.verify.harness import peer
        from kv_patches.verify.harness.driver import Driver
        from kv_patches.verify.harness.engine import Setup

        pool, transfer = running * 40, peer.transfer("kv_both")
        setup = Setup(
            pool=pool, block_size=16, max_running=running, token_budget=running * 16, transfer=transfer
        )
        self.driver = Driver(setup)
        self.scheduler = self.driver.scheduler
        for index in range(running):
            self.driver.add_request(str(index), [1] * (1 + index % 16), 2000)
        self.in_flight = deque([self.scheduler.schedule()])

    def step(self):
        oldest = self.in_flight.popleft()
        output = self.driver.runner_output(oldest)
        start = time.thread_time_ns()
        self.in_flight.append(self.scheduler.schedule())
        self.scheduler.update_from_output(oldest, output)
        return time.thread_time_ns() - start


def stock_decoding(running):
    """The patches that a step meets attach to a scheduler as it is built."""
    with mock.patch("kv_patches.scheduler.attach.attach"):
        return Decoding(running)


def step_ratio(running):
    """Pairs are built in both orders, since where their objects lie in memory is worth a percent."""
    pairs = []
    for _ in range(2):
        pairs.append((stock_decoding(running), Decoding(running)))
        pairs.append((Decoding(running), stock_decoding(running))[::-1])
    ratios, times = [], []
    for index in range(STEPS[running]):
        for stock, patched in pairs:
            cost = {each: each.step() for each in ((stock, patched) if index % 2 else (patched, stock))}
            ratios.append(cost[patched] / cost[stock])
            times.append(cost[stock])
    return statistics.median(ratios), statistics.median(times) / 1000


def memory_ratio():
    from kv_patches.verify.harness import peer
    from kv_patches.verify.harness.engine import Setup
    from kv_patches.verify.harness.jobs import job
    from kv_patches.verify.harness.simulation import Scenario, Simulation

    simulation = Simulation(Scenario(Setup(pool=6, transfer=peer.transfer("kv_both")), ()))
    blocks, preemptions = {}, 0
    for done in range(10, 5001, 10):
        jobs = (
            job(
                f"r{n}",
                4,
                2,
                peer.Transfers(peer.Load(3)) if n % 5 == 1 else peer.HAND_OFF,
                aborts=simulation.tick + 2 if n % 7 == 0 else None,
            )
            for n in range(done - 10, done)
        )
        simulation.serve(jobs)
        preemptions += simulation.preemptions
        if done in (1000, 5000):
            gc.collect()
            blocks[done] = sys.getallocatedblocks()
    print(f"memory: {blocks} allocated blocks, over {preemptions} preemptions")
    return (blocks[5000] - blocks[1000]) / 4000


def off_cost_ms():
    script = "from time import perf_counter as now; start = now(); import kv_patches; "
    script += "kv_patches.register(); print(now() - start)"
    env = {name: value for name, value in os.environ.items() if name != "KV_PATCHES"}
    return 1000 * statistics.median(
        float(subprocess.check_output([sys.executable, "-c", script], env=env)) for _ in range(9)
    )


def main():
    os.environ["KV_PATCHES"] = "1"
    host.prepare()
    logging.disable(logging.WARNING)
    results = []
    gc.disable()
    for running in STEPS:
        ratio, stock_us = step_ratio(running)
        print(f"{running} running: stock {stock_us:.0f} us a step, patched {ratio:.3f} times that")
        results.append({"name": f"Scheduler step, {running:,} running", "ratio": ratio, "target": 1.01})
    gc.enable()
    results.append({"name": "Objects kept for each request", "ratio": memory_ratio(), "target": 0.3})
    print(f"off: {off_cost_ms():.2f} ms")
    print(json.dumps([{**result, "better": "lower"} for result in results]))


if __name__ == "__main__":
    main()
