"""The cost of the patches in the scheduler, with every patch on.

Step: a control and a patched scheduler, each in a process of its own, run the same decoding requests on a
`kv_both` connector with async scheduling. They take turns on one core, and each `schedule` plus
`update_from_output` is timed in CPU time. A pair's figure is the median of its steps' ratios. Where a
process's memory lies is worth a percent or two, so the result is the mean of many pairs. The control
has one patch on, which has no code in a step. It is also timed against stock, to show the noise.

Backlog: the same, while 5,000 more requests wait with their KV loading or loaded. In each step eight loads
end, and eight requests finish.

Memory: requests go through a starved patched server in the simulation, with preemptions, aborts, loads and
hand-offs. The figure is the growth of Python's count of allocated blocks for each request, from the
1,000th request to the 5,000th. A leak of one object for each request would give 1.

Off: the time to import the entry module and call it with KV_PATCHES unset, in a fresh process.
"""

import functools
import gc
import json
import logging
import os
import random
import statistics
import subprocess
import sys
import time
from collections import deque

from benchmarks import paired_steps
from kv_patches.runtime import wrap
from kv_patches.verify.harness import host

RUNS = {256: (64, 32), 2560: (16, 12)}
"""For each number of running requests: the pairs, and the steps of each."""
BACKLOGS = {"loading": {}, "loaded": {"loaded": 4500}, "loading, by priority": {"policy": "priority"}}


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

    def close(self):
        self.scheduler.shutdown()

    def prepare(self):
        self.output = self.driver.runner_output(self.in_flight[0])

    def step(self):
        oldest = self.in_flight.popleft()
        start = time.thread_time_ns()
        self.in_flight.append(self.scheduler.schedule())
        self.scheduler.update_from_output(oldest, self.output)
        return time.thread_time_ns() - start


class Backlog(Decoding):
    RUNNING, TURNOVER = 256, 8

    def __init__(self, waiting, loaded=0, policy="fcfs"):
        from kv_patches.verify.harness import peer
        from kv_patches.verify.harness.driver import Driver
        from kv_patches.verify.harness.engine import Setup

        transfer, pool = peer.transfer("kv_consumer"), 8 * (waiting + self.RUNNING)
        self.driver = Driver(
            Setup(
                pool=pool,
                block_size=16,
                max_running=self.RUNNING,
                token_budget=8192,
                policy=policy,
                transfer=transfer,
            )
        )
        self.scheduler = self.driver.scheduler
        self.loading = [str(index) for index in range(waiting + self.RUNNING)]
        for name in self.loading:
            self.driver.add_request(name, [1] * 16, 2000, peer.Transfers(peer.Load(15)))
        random.Random(0).shuffle(self.loading)
        # At each admission stock counts the blocks of every earlier load, which would take minutes here.
        with wrap(self.scheduler, "_inflight_prefill_reserved_blocks", lambda count: 0):
            self.driver.run_steps()
        self.driver.run_steps(finished_recving=self.end_loads(self.RUNNING + loaded))
        self.in_flight = deque([self.scheduler.schedule()])

    def end_loads(self, count):
        return {self.loading.pop() for _ in range(count)}

    def prepare(self):
        from vllm.v1.outputs import KVConnectorOutput

        for request in self.scheduler.running[: self.TURNOVER]:
            self.driver.abort(request.request_id)
        report = KVConnectorOutput(finished_recving=self.end_loads(self.TURNOVER))
        self.output = self.driver.runner_output(self.in_flight[0], kv_connector_output=report)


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
    host.prepare(load_plugins=False)
    logging.disable(logging.WARNING)
    Decoding(1).prepare()  # So that no fork has to import the engine.
    results = []
    for running, (pairs, steps) in RUNS.items():
        samples = paired_steps.measure(functools.partial(Decoding, running), pairs, steps)
        ratio, note = paired_steps.summary(samples)
        name = f"Scheduler step, {running:,} running"
        results.append({"name": name, "ratio": ratio, "target": 1.01, "note": f"{name}: {note}."})
    for kind in BACKLOGS:
        samples = paired_steps.measure(functools.partial(Backlog, 5000, **BACKLOGS[kind]), 4, 12)
        ratio, note = paired_steps.summary(samples)
        name = f"Scheduler step, 5,000 {kind}"
        results.append({"name": name, "ratio": ratio, "target": None, "note": f"{name}: {note}."})
    control = paired_steps.measure(functools.partial(Decoding, 256), *RUNS[256], paired_steps.CONTROL, None)
    results.append(
        {
            "name": "Control against stock, 256 running",
            "ratio": paired_steps.summary(control)[0],
            "target": None,
        }
    )
    paired_steps.turn_on()
    results.append({"name": "Objects kept for each request", "ratio": memory_ratio(), "target": 0.3})
    print(f"off: {off_cost_ms():.2f} ms")
    print(json.dumps([{**result, "better": "lower"} for result in results]))


if __name__ == "__main__":
    main()
