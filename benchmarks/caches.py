"""What the patches cost a server with a KV cache connector, when nothing is preempted.

Both halves of each real connector run in the simulation, with async scheduling and scripted copies.

Hit rate: 48 requests ask for parts of four texts, one after another, from a pool that holds about one.
The figure is the blocks that the patched server loads, over those that stock loads. `OffloadingConnector`
has a model with a sliding window beside full attention, and two blocks under each key.

Step: a stock and a patched server decode 256 requests and save their blocks. They are timed as in
`scheduler_step`. The forks of one process share its heap, and what it has run before moves all of their
ratios by a percent or two. So the result is the mean of eight runs in fresh processes, which take the
connectors in a rotating order, and its standard error is theirs.
"""

import contextlib
import functools
import json
import logging
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from random import Random

from benchmarks import paired_steps
from kv_patches.verify.harness import host

RUNNING, RUNS, PAIRS, STEPS = 256, 8, 8, 32


def caches():
    from kv_patches.verify.harness.cache.lmcache import LMCacheSimulation
    from kv_patches.verify.harness.cache.offloading import OffloadingSimulation
    from kv_patches.verify.harness.cache.simple_offload import SimpleOffloadSimulation
    from kv_patches.verify.harness.stores.mooncake import MooncakeStoreSimulation

    return {
        "OffloadingConnector": OffloadingSimulation,
        "SimpleCPUOffloadConnector": SimpleOffloadSimulation,
        "LMCacheMPConnector": LMCacheSimulation,
        "MooncakeStoreConnector": MooncakeStoreSimulation,
    }


def loaded_blocks(name):
    from kv_patches.verify.harness.cache.simulation import CacheOptions
    from kv_patches.verify.harness.engine import Setup
    from kv_patches.verify.harness.jobs import Job
    from kv_patches.verify.harness.simulation import Scenario

    random = Random(0)
    texts = [random.choices(range(100), k=64) for _ in range(4)]
    prompts = (tuple(random.choice(texts)[: random.randint(32, 64)]) for _ in range(48))
    jobs = tuple(Job(f"r{n}", prompt, 4, arrives=12 * n) for n, prompt in enumerate(prompts))
    setup, options = Setup(pool=20, prefix_caching=True), CacheOptions(blocks=256)
    if name == "OffloadingConnector":
        setup, options = replace(setup, pool=40, windows=(None, 16)), replace(options, chunk=2)
    run = caches()[name](Scenario(setup, jobs), options).run()
    assert not run.preemptions
    return run.loaded_blocks


class Decoding:
    def __init__(self, name):
        from kv_patches.verify.harness.cache.simulation import CacheOptions
        from kv_patches.verify.harness.driver import Driver
        from kv_patches.verify.harness.engine import Setup
        from kv_patches.verify.harness.simulation import Scenario

        pool = RUNNING * 24
        setup = Setup(pool, 16, v2_runner=True, max_running=RUNNING, token_budget=8192, prefix_caching=True)
        options = CacheOptions(blocks=pool, extra=(("offload_prompt_only", False),))
        self.simulation = caches()[name](Scenario(setup, ()), options)
        self.open = contextlib.ExitStack()
        self.close = self.open.close
        if isinstance(self.simulation, contextlib.AbstractContextManager):
            self.open.enter_context(self.simulation)
        self.driver = Driver(setup)
        # Stock's would be freed here and the patched one later, and the holes are worth a percent.
        self.unused = self.driver.scheduler
        self.driver.scheduler = self.scheduler = self.simulation.scheduler
        for index in range(RUNNING):
            self.driver.add_request(str(index), [index] * (1 + index % 16), 2 * STEPS)
        self.in_flight = self.scheduler.schedule()

    def report(self, batch):
        """The connector's half in the worker does its part of a step, with no forward pass."""
        self.simulation.tick = self.simulation.peer.tick = self.simulation.tick + 1
        for stream in self.simulation.streams:
            stream.run_due()
        [rank] = self.simulation.server.executor.ranks
        with rank.turn():
            return rank.runner.kv_connector.no_forward(batch).kv_connector_output

    def prepare(self):
        self.output = self.driver.runner_output(
            self.in_flight, kv_connector_output=self.report(self.in_flight)
        )

    def step(self):
        oldest, start = self.in_flight, time.thread_time_ns()
        self.in_flight = self.scheduler.schedule()
        self.scheduler.update_from_output(oldest, self.output)
        return time.thread_time_ns() - start


def patched_loaded_blocks(name):
    paired_steps.turn_on()
    return loaded_blocks(name)


def one_run(first):
    """For each cache: the ratio of the hit rates, and that of the steps with stock's time."""
    host.prepare(load_plugins=False)
    logging.disable(logging.WARNING)
    found, names = {}, list(caches())
    for name in (names[(first + at) % len(names)] for at in range(len(names))):
        hits = paired_steps.in_a_fork(patched_loaded_blocks, name) / loaded_blocks(name)
        samples = paired_steps.measure(functools.partial(Decoding, name), PAIRS, STEPS)
        found[name] = hits, tuple(map(statistics.mean, zip(*samples, strict=True)))
    return found


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    runs, results = [in_a_fresh_process(one_run, first) for first in range(RUNS)], []
    for name in runs[0]:
        hit_ratios, samples = zip(*(run[name] for run in runs), strict=True)
        hits, (step, note) = min(hit_ratios), paired_steps.summary(samples)
        results += [
            {"name": f"Hit rate, {name}", "ratio": hits, "target": 0.98, "better": "higher"},
            {
                "name": f"Scheduler step, {name}",
                "ratio": step,
                "target": 1.02,
                "better": "lower",
                "note": f"{name}: {note}.",
            },
        ]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
