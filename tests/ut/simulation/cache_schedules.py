"""Draws a server with a cache, and traffic that asks for its prompts again, from a seed.

`compare` runs the same seeds on stock and with every patch, in forks of one process, as `selections` does.
"""

import importlib
import json
import logging
import multiprocessing
import os
import subprocess
import sys
from dataclasses import replace
from random import Random

import kv_patches
from kv_patches.verify import Fault
from kv_patches.verify.harness import host

BLOCK = 4
_MARK = "results: "


def draw(seed, hybrid=True, windows=True, chunks=True, failures=True):
    """A `Scenario` and its `CacheOptions`. Every fourth seed has room for all, and nothing goes wrong."""
    from kv_patches.verify.harness.cache.simulation import CacheOptions
    from kv_patches.verify.harness.engine import Setup
    from kv_patches.verify.harness.simulation import Scenario
    from tests.ut.simulation import schedules, stock_limits

    random, is_quiet = Random(seed), seed % 4 == 0
    models = [(None,), (None,), (None, 6) if hybrid else (None,), (6,) if windows else (None,)]
    setup = Setup(
        block_size=BLOCK,
        async_scheduling=random.random() < 0.7,
        pp=random.choice([1, 1, 1, 2]),
        v2_runner=random.random() < 0.4,
        draft_tokens=random.choice([0, 0, 0, 2]),
        policy=random.choice(["fcfs", "fcfs", "priority"]),
        prefix_caching=random.random() < 0.6,
        token_budget=random.choice([7, 16, 64]),
        long_prefill_threshold=random.choice([0, 0, 5]),
        max_running=random.choice([2, 8, 8]),
        windows=random.choice(models),
    )
    if hybrid and seed % 5 == 3 and not stock_limits.before("0.23"):
        setup = replace(setup, windows=(None,), recurrent=True, prefix_caching=True, draft_tokens=0)
        setup = replace(setup, v2_runner=setup.v2_runner and not stock_limits.before("0.26"))
    options = CacheOptions(
        blocks=256 if is_quiet else random.choice([8, 24, 64]),
        chunk=random.choice([1, 1, 2, 3]) if chunks else 1,
        ticks=random.choice([(0, 1), (1, 2), (0, 2, 5)]),
        failing_loads=random.choice([0, 0, 0.4]) * (failures and not is_quiet),
        failing_saves=random.choice([0, 0, 0.3]) * (failures and not is_quiet),
        policy=random.choice(["recompute", "fail"]),
        beside_peer=random.random() < 0.3 and not is_quiet,
        is_reset_too=random.random() < 0.3,
    )
    setup = stock_limits.within(setup)
    texts = [random.choices(range(100), k=24) for _ in range(2)]
    jobs = [
        _job(random, index, random.choice(texts), options, is_quiet) for index in range(random.randint(5, 9))
    ]
    jobs = tuple(stock_limits.job_within(job, setup) for job in jobs)
    pool = schedules.just_enough(setup, jobs) + 3 * setup.recurrent
    pool += 200 if is_quiet else random.choice([0, 1, 3, 8])
    resets = () if is_quiet else tuple(random.sample(range(1, 25), random.choice([0, 0, 1, 3])))
    return Scenario(replace(setup, pool=pool), jobs, resets, seed), options


def _job(random, index, text, options, is_quiet):
    from kv_patches.verify.harness.jobs import Job
    from kv_patches.verify.harness.peer import Load, Save, Transfers

    arrives = random.choice([0, random.randint(0, 8), random.randint(8, 20), random.randint(12, 30)])
    prompt = tuple(text[: random.choice([random.randint(3, 24), BLOCK * random.randint(1, 6)])])
    job = Job(f"r{index}", prompt, random.randint(1, 9), arrives=arrives, priority=random.randint(0, 2))
    if is_quiet:
        return job
    job = replace(job, aborts=arrives + random.randint(1, 6) if random.random() < 0.25 else None)
    kind, ticks = random.random(), (random.randint(0, 3),)
    if options.beside_peer and kind < 0.5:
        fails_on = random.choice([(), (), (0,)])
        load = Load(random.randint(1, len(prompt) - 1), sync=kind < 0.15, ticks=ticks, fails_on=fails_on)
        return replace(job, transfers=Transfers(load))
    if options.beside_peer and kind < 0.7:
        return replace(job, transfers=Transfers(saves=(Save(ticks=ticks, hands_off=True),)))
    if kind > 0.92 and options.policy == "recompute":  # After an error, a session's next turn starts afresh.
        return replace(job, later_chunks=(tuple(random.choices(range(100), k=6)),), max_tokens=3)
    return replace(job, prompt_logprobs=kind > 0.84)


def compare(module, names, seeds):
    """`names` are those of functions in `module`. The results are by selection, then name, then seed."""
    command = [sys.executable, "-m", __name__, str(seeds), module, *names]
    done = subprocess.run(command, env={**os.environ, "KV_PATCHES": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.partition(_MARK)[2].splitlines()[0])


def outcome(simulation):
    try:
        run = simulation.run()
    except Fault as fault:
        return {"fault": str(fault)}
    counts = {"loaded": run.loaded_blocks, "checked": run.checked_blocks, "preempted": run.preemptions}
    return counts | {"full_attention": not (any(run.setup.windows) or run.setup.recurrent)}


def _simulate(selection, module, names, seeds):
    os.environ["KV_PATCHES"] = selection
    kv_patches.register()
    caches = vars(importlib.import_module(f"tests.ut.simulation.{module}"))
    return {name: [outcome(caches[name](seed)) for seed in range(seeds)] for name in names}


def _main(seeds, module, *names):
    host.prepare(load_plugins=False)
    logging.disable(logging.ERROR)
    _simulate("0", module, names, 2)  # The forks share what these import.
    results = {}
    for selection in ("0", "all"):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results[selection] = pool.apply(_simulate, (selection, module, names, int(seeds)))
    print(_MARK + json.dumps(results))


if __name__ == "__main__":
    _main(*sys.argv[1:])
