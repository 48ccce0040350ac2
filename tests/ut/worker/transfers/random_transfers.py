"""Draws a server and its traffic from a random source."""

from dataclasses import replace
from random import Random

from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.simulation import Scenario
from kv_patches.verify.harness.transfer_simulation import (
    SEVERAL_CHILDREN_TAKE_GROUPS,
    TransferSimulation,
    job,
    wired,
)
from kv_patches.verify.harness.wire import Load, Plan, Save


def scenario(random, **fixed):
    pp = random.choice([1, 1, 2, 4])
    windows = random.choice([(None,), (None,), (8,), (None, 8)])
    children = random.randint(1, 3) if SEVERAL_CHILDREN_TAKE_GROUPS or len(windows) == 1 else 1
    setup = Setup(
        pool=random.choice([8, 10, 14, 40]) * len(windows),
        async_scheduling=random.random() < 0.7,
        pp=pp,
        tp=random.randint(1, 8 // pp),
        v2_runner=random.random() < 0.3,
        draft_tokens=random.choice([0, 0, 2]) if pp == 1 else 0,
        policy=random.choice(["fcfs", "priority"]),
        prefix_caching=random.random() < 0.5,
        token_budget=random.choice([8, 256]),
        long_prefill_threshold=random.choice([0, 0, 4]),
        max_running=random.choice([2, 8]),
        windows=windows,
        transfer=wired(
            children, random.choice(["recompute", "fail"]), random.choice(["kv_both", "kv_consumer"])
        ),
    )
    jobs = [_job(random, index, children, any(windows)) for index in range(random.randint(1, 7))]
    return Scenario(replace(setup, **fixed), tuple(jobs))


def _job(random, index, children, windowed):
    def ticks():
        return tuple(random.randint(0, 5) for _ in range(3))

    length = random.randint(2, 20)
    load = Load(
        # After a load of the whole prompt, the last token's window would start before the loaded blocks.
        tokens=random.choice([length, random.randint(1, length)]) - windowed,
        child=random.randrange(children),
        sync=random.random() < 0.35,
        ticks=ticks(),
        fails_on=random.choice([(), (), (random.randrange(8),), tuple(range(8))]),
        fails_from=random.choice([0, random.randrange(length)]),
        names_request=random.random() < 0.5,
        again=random.random() < 0.4,
        heals=random.random() < 0.5,
    )
    plan = Plan(
        load=load if random.random() < 0.8 else None,
        saves=tuple(
            Save(child, ticks(), random.random() < 0.5) for child in range(children) if random.random() < 0.5
        ),
        # A report names no transfer, so one child's empty pull cannot be told from its next load.
        empty_pull=random.choice(
            [None, *(child for child in range(children) if child != load.child or not load.again)]
        ),
        echo=random.choice([None, None, 1, 4]),
        stutter=random.random() < 0.2,
    )
    arrives = random.randint(0, 8)
    family = 30 * random.randrange(3)
    shared = random.choice([1, 8, 20])
    prompt = tuple(family + at if at < shared else (7 * index + at) % 100 for at in range(length))
    return job(
        f"r{index}",
        length,
        random.randint(1, 8) if random.random() < 0.95 else None,
        plan,
        prompt=prompt,
        arrives=arrives,
        aborts=arrives + random.randint(1, 8) if random.random() < 0.3 else None,
        priority=random.randint(0, 2),
        stops=tuple(range(random.choice([0, 25]))),
    )


def simulation(seed, variant):
    return TransferSimulation(scenario(Random(seed)).on(variant))
