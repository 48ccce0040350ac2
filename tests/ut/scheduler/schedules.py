"""Random schedules for the simulation. A seed gives the same one on every release."""

import random
from dataclasses import replace

from kv_patches.runtime import defines
from kv_patches.runtime.build import Build
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import END_OF_THOUGHT, Job
from kv_patches.verify.harness.paged_worker import VOCABULARY
from kv_patches.verify.harness.simulation import Scenario, Simulation

BLOCK = 4
# Before 0.26 a window moves on with tokens in flight. When those are taken back, as rejected drafts
# or at the end of a session's turn, even a request alone is wrong.
WINDOWS_RUN_AHEAD = not defines("vllm.v1.request:Request.num_in_flight_tokens").holds(Build.installed())


def window_runs_ahead(setup):
    return WINDOWS_RUN_AHEAD and setup.async_scheduling and any(setup.windows)


def random_job(rng, index, setup, role, shared_prefix):
    length = rng.randint(2, rng.choice([9, 13, 30]))
    start = shared_prefix[: rng.choice([0, 4, 8])]
    prompt = (*start, *(rng.randrange(VOCABULARY) for _ in range(length)))[:length]
    job = Job(
        f"r{index}",
        prompt,
        max_tokens=rng.randint(1, 8),
        arrives=rng.choice([0, 0, rng.randint(0, 12)]),
        aborts=rng.randint(1, 14) if rng.random() < 0.12 else None,
        request_id="reused" if rng.random() < 0.15 else None,
        priority=rng.randint(0, 2),
        stops=tuple(range(rng.choice([0, 0, 15]))),
        logprobs=rng.random() < 0.3,
    )
    kind = rng.random()
    if kind < 0.08:
        return replace(job, max_tokens=None, logprobs=False)
    if kind < 0.16 and not window_runs_ahead(setup):
        chunks = tuple(
            tuple(rng.choices(range(VOCABULARY), k=rng.randint(1, 4))) for _ in range(rng.randint(1, 2))
        )
        return replace(job, later_chunks=chunks, max_tokens=rng.randint(1, 3))
    if kind < 0.3:
        reasons = rng.random() < 0.5
        return replace(job, grammar=True, reasons=reasons, prompt=(END_OF_THOUGHT, *prompt))
    if role in ("kv_consumer", "kv_both") and rng.random() < 0.5:
        return replace(job, loads=True)
    hands_off = role in ("kv_producer", "kv_both") and rng.random() < 0.8
    return replace(job, hands_off=hands_off, prompt_logprobs=rng.random() < 0.25)


def random_scenario(seed, variant):
    rng = random.Random(seed)
    role = rng.choice([None, "kv_producer", "kv_consumer", "kv_both"])
    setup = Setup(
        block_size=BLOCK,
        async_scheduling=rng.random() < 0.8,
        pp=rng.choice([1, 1, 2, 3]),
        v2_runner=rng.random() < 0.4,
        draft_tokens=rng.choice([0, 0, 1, 3]),
        policy=rng.choice(["fcfs", "fcfs", "priority"]),
        prefix_caching=rng.random() < 0.5,
        token_budget=rng.choice([8, 16, 256]),
        long_prefill_threshold=rng.choice([0, 0, 5, 8]),
        windows=rng.choice([(None,), (None,), (None,), (6,), (None, 6)]),
        transfer=peer.transfer(role) if role else None,
    )
    setup = Scenario(setup, ()).on(variant).setup
    if window_runs_ahead(setup):
        setup = replace(setup, draft_tokens=0)
    shared_prefix = tuple(rng.choices(range(VOCABULARY), k=8))
    jobs = tuple(random_job(rng, index, setup, role, shared_prefix) for index in range(rng.randint(2, 6)))
    # Just enough for the longest request to run alone, with every step in flight.
    longest = max(
        len(job.prompt)
        + sum(map(len, job.later_chunks))
        + (job.max_tokens or 0) * (1 + len(job.later_chunks))
        for job in jobs
    )
    blocks = -(-(longest + setup.draft_tokens * setup.depth) // BLOCK) * len(setup.windows)
    return Scenario(
        replace(setup, pool=blocks + rng.choice([0, 0, 1, 3])),
        jobs,
        resets=tuple(rng.sample(range(1, 12), rng.choice([0, 0, 1, 3]))),
        transfer_ticks=(1, 4),
        resends_prompt_logprobs=setup.v2_runner,
        seed=seed,
    )


def simulation(seed, variant):
    return Simulation(random_scenario(seed, variant))
