"""Draws a server and its traffic from a seed. A seed gives the same draws on every release.

Even seeds put the scheduler under pressure with every kind of request. Odd seeds have fewer kinds of
request, and transfers that fail, repeat their reports and go through `MultiConnector`.
"""

from dataclasses import replace
from random import Random

from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import Job
from kv_patches.verify.harness.peer import Load, Save, Transfers
from kv_patches.verify.harness.server.answers import END_OF_THOUGHT, VOCABULARY
from kv_patches.verify.harness.simulation import Scenario
from tests.ut.simulation import extras, stock_limits

BLOCK = 4


def scenario(seed, variant, with_extras=False, job_variant=None):
    """`variant(setup)` and `job_variant(random, job, setup)` change what was drawn, within stock's limits."""
    random, more = Random(seed), Random(f"extras {seed}")
    setup = _setup(random, rough_transfers=seed % 2)
    setup = stock_limits.within(variant(extras.for_setup(more, setup) if with_extras else setup))
    shared_prefix = tuple(random.choices(range(VOCABULARY), k=8))
    add_traits = _with_rough_transfers if seed % 2 else _with_a_feature
    jobs = [
        add_traits(random, _job(random, index, setup, shared_prefix), setup)
        for index in range(random.randint(2, 6))
    ]
    jobs = [extras.for_job(more, job, setup) for job in jobs] if with_extras else jobs
    jobs = [job_variant(more, job, setup) for job in jobs] if job_variant else jobs
    jobs = tuple(stock_limits.job_within(job, setup) for job in jobs)
    resets = () if seed % 2 else tuple(random.sample(range(1, 12), random.choice([0, 0, 0, 1, 3])))
    pool = just_enough(setup, jobs) + stock_limits.spare_blocks(setup)
    # With prefix caching, a step copies the state to a new block, and the old one is freed after it.
    pool += setup.recurrent * setup.prefix_caching * (setup.pp + 1)
    pool += random.choice([0, 0, 1, 3, 8 if seed % 2 else 2])
    pauses = tuple(stock_limits.pause_within(pause, setup, jobs) for pause in extras.pauses(more))
    events = (pauses, extras.waves(more)) if with_extras else ()
    return Scenario(replace(setup, pool=pool), jobs, resets, seed, *events)


def _setup(random, rough_transfers):
    windows, recurrent = random.choice(
        [((None,), False)] * 3 + [((6,), False), ((None, 6), False), ((None,), True)]
    )
    role = random.choice(["kv_consumer", "kv_both", *([] if rough_transfers else ["kv_producer", None])])
    children = random.randint(1, 3) if rough_transfers else 1
    if len(windows) + recurrent > 1 and not issubclass(MultiConnector, SupportsHMA):
        children = 1
    return Setup(
        block_size=BLOCK,
        async_scheduling=random.random() < 0.8,
        pp=random.choice([1, 1, 1, 2, 2, 3]),
        tp=random.choice([1, 2, 3]) if rough_transfers else 1,
        v2_runner=random.random() < 0.4,
        draft_tokens=random.choice([0, 0, 1, 3]),
        policy=random.choice(["fcfs", "fcfs", "priority"]),
        prefix_caching=random.random() < 0.5 and not recurrent,
        token_budget=random.choice([8, 16, 64, 64]),
        long_prefill_threshold=random.choice([0, 0, 5, 8]),
        max_running=random.choice([2, 8, 8]),
        windows=windows,
        recurrent=recurrent,
        pooling=random.random() < 0.06,
        transfer=role and peer.transfer(role, children, random.choice(["recompute", "fail"])),
    )


def _job(random, index, setup, shared_prefix):
    length = random.randint(2, random.choice([9, 13, 24]))
    start = shared_prefix[: random.choice([0, 4, 8])]
    arrives = random.choice([0, 0, random.randint(0, 10)])
    return Job(
        f"r{index}",
        (*start, *random.choices(range(VOCABULARY), k=length))[:length],
        max_tokens=None if setup.pooling else random.randint(1, 5 + 3 * setup.draft_tokens),
        arrives=arrives,
        aborts=arrives + random.randint(1, 8) if random.random() < 0.18 else None,
        priority=random.randint(0, 2),
        stops=tuple(range(random.choice([0, 0, 15]))),
    )


def _with_a_feature(random, job, setup):
    role, kind, ticks = setup.transfer and setup.transfer["kv_role"], random.random(), (random.randint(1, 4),)
    job = replace(job, request_id="reused" if random.random() < 0.15 else None)
    if not setup.pooling:
        job = replace(job, logprobs=random.random() < 0.3)
        if kind < 0.1:
            chunks = [
                random.choices(range(VOCABULARY), k=random.randint(1, 4)) for _ in range(random.randint(1, 2))
            ]
            return replace(job, later_chunks=tuple(map(tuple, chunks)), max_tokens=random.randint(1, 3))
        if kind < 0.35:
            return replace(
                job, grammar=True, reasons=random.random() < 0.3, prompt=(END_OF_THOUGHT, *job.prompt)
            )
    if role in ("kv_consumer", "kv_both") and random.random() < 0.5:
        return replace(job, transfers=Transfers(Load(len(job.prompt) - 1, ticks=ticks)))
    if role in ("kv_producer", "kv_both") and random.random() < 0.8:
        tokens = job.max_tokens and random.choice([1, job.max_tokens])
        job = replace(job, transfers=Transfers(saves=(Save(ticks=ticks, hands_off=True),)), max_tokens=tokens)
    return replace(job, prompt_logprobs=random.random() < 0.25 and not setup.pooling)


def _with_rough_transfers(random, job, setup):
    def ticks():
        return tuple(random.randint(0, 4) for _ in range(3))

    length = len(job.prompt)
    children = range(len(setup.transfer.get("kv_connector_extra_config", {}).get("connectors", "1")))
    # After a load of the whole prompt, the last token is computed again. That needs the recurrent state
    # before it, which the connectors know.
    longest = length - setup.recurrent
    load = Load(
        tokens=random.choice([longest, random.randint(1, longest)]),
        child=random.choice(children),
        sync=random.random() < 0.35,
        ticks=ticks(),
        fails_on=random.choice([(), (), (random.randrange(9),), tuple(range(9))]),
        fails_from=random.choice([0, random.randrange(length)]),
        names_request=random.random() < 0.5,
        again=random.random() < 0.4,
        heals=random.random() < 0.5,
    )
    transfers = Transfers(
        load=load if random.random() < 0.8 else None,
        saves=tuple(
            Save(child, ticks(), random.random() < 0.5) for child in children if random.random() < 0.4
        ),
        # A report names no transfer, so one child's empty pull cannot be told from its next load.
        empty_pull=random.choice(
            [None, None, *(each for each in children if each != load.child or not load.again)]
        ),
        echo=random.choice([None, None, None, 1, 4]),
        stutter=random.random() < 0.15,
    )
    return replace(job, transfers=transfers)


def just_enough(setup, jobs):
    """The blocks for the longest request to run alone, with every step in flight."""
    longest = max(
        sum(map(len, job.inputs)) + (job.max_tokens or 0) * (1 + len(job.later_chunks)) for job in jobs
    )
    tokens = longest + setup.draft_tokens * (setup.pp + 2)
    return -(-tokens // BLOCK) * len(setup.windows) + setup.recurrent * (1 + setup.draft_tokens)
