"""Where a release is said not to need a patch, seeded schedules full of that patch's features must pass.

The general schedules draw each feature rarely, and so can miss a sign that claims too much.
"""

import importlib.util
from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime import VLLM
from kv_patches.runtime.assessment import State
from kv_patches.verify import Fault
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.server.loop import Pause
from kv_patches.verify.harness.simulation import Simulation, prepare
from kv_patches.verify.scheduler.kv_both_livelock import with_slow_saves
from tests.conftest import assessment_of
from tests.ut.simulation import schedules, stock_limits

pytestmark = pytest.mark.skipif(
    any(map(importlib.util.find_spec, ("vllm_ascend", "vllm_omni"))),
    reason="these are the signs of vLLM itself",
)


def server(role=None, **features):
    """With a `role`, a seed that draws no connector, or a producer, gets a connector of that role."""

    def variant(setup):
        has_loads = setup.transfer and setup.transfer["kv_role"] != "kv_producer"
        transfer = peer.transfer(role) if role and not has_loads else setup.transfer
        return replace(
            setup, **{"async_scheduling": True, "pooling": False, "transfer": transfer, **features}
        )

    return variant


def hybrid(setup):
    transfer = setup.transfer and peer.transfer(setup.transfer["kv_role"])
    return replace(setup, recurrent=True, windows=(None,), pooling=False, transfer=transfer)


def at_once(random, job, setup):
    """So that the requests preempt each other."""
    return replace(job, arrives=0, aborts=None)


def plain(job):
    return replace(job, transfers=peer.NO_TRANSFERS, grammar=False, reasons=False, sampling=None, images=())


def as_session(random, job, setup):
    chunks = tuple(tuple(random.choices(range(100), k=random.randint(1, 6))) for _ in range(2))
    job = replace(plain(job), prompt_logprobs=False, request_id=None, max_tokens=random.randint(1, 5))
    return replace(job, later_chunks=chunks, stops=tuple(range(random.choice([0, 40]))))


def with_prompt_logprobs(random, job, setup):
    return replace(plain(job), arrives=0, later_chunks=(), prompt_logprobs=True)


def loading(random, job, setup):
    load = peer.Load(len(job.prompt) - 1, ticks=(random.randint(0, 3),))
    return (
        job
        if random.random() < 0.3
        else replace(plain(job), later_chunks=(), prompt_logprobs=False, transfers=peer.Transfers(load))
    )


def with_hybrid_hits(setup):
    return replace(server("kv_both")(hybrid(setup)), prefix_caching=True)


def with_a_window(setup):
    return server("kv_both", windows=(6,), recurrent=False)(setup)


def paused_early(scenario):
    pause = stock_limits.pause_within(Pause(2, "keep"), scenario.setup, scenario.jobs)
    return Simulation(replace(scenario, pauses=(pause,)))


FEATURES = {
    "scheduler.stale-output": (server(), at_once),
    "scheduler.kv-delivery": (server("kv_both"), at_once),
    "scheduler.kv-both-livelock": (server("kv_both", long_prefill_threshold=5), at_once),
    "scheduler.parked-request": (server("kv_consumer"), loading),
    "scheduler.prompt-logprobs": (server("kv_both"), with_prompt_logprobs),
    "scheduler.runner-state": (server(draft_tokens=3, token_budget=8), at_once),
    "scheduler.session-hashes": (server(prefix_caching=True), as_session),
    "scheduler.hybrid-hits": (with_hybrid_hits, loading),
    "scheduler.negative-counter": (server("kv_both"), None),
    "worker.deferred-free": (server("kv_consumer", late_writes=True), loading),
    "worker.window-deferred-free": (with_a_window, loading),
    "worker.preemption-storm": (server("kv_consumer"), at_once),
    "worker.pause-during-load": (server("kv_consumer"), loading, paused_early),
    "worker.pipeline-reports": (server("kv_both", pp=2), loading),
}
"""By patch, what its fault needs of the server, of each request, and of the events."""


def faults(pytestconfig, variant, job_variant, simulation=Simulation):
    found = {}
    for seed in range(24 if pytestconfig.getoption("--all-selections") else 4):
        scenario = schedules.scenario(seed, variant, True, job_variant)
        try:
            simulation(scenario).run()
        except Fault as fault:
            found[seed] = str(fault)
    return found


def test_every_patch_of_the_scheduler_that_can_be_not_needed_has_its_features():
    own = (patch for patch in CATALOGUE.patches if patch.engine is VLLM and patch.connector is None)
    # The simulation has neither Ray nor the CPU worker. The features of `hybrid-hits` cover the third.
    others = {"worker.ray-reports", "worker.cpu-reports", "worker.sync-mamba-loads"}
    assert {patch.name for patch in own if patch.not_needed} - others <= FEATURES.keys()


@pytest.mark.parametrize("name", [name for name in FEATURES if assessment_of(name).state is State.NOT_NEEDED])
def test_a_release_that_does_not_need_a_patch_serves_its_features(pytestconfig, name):
    assert faults(pytestconfig, *FEATURES[name]) == {}


def test_sessions_on_a_hybrid_model_get_the_right_tokens(pytestconfig):
    assert faults(pytestconfig, hybrid, as_session) == {}


@pytest.mark.skipif(stock_limits.before("0.23"), reason="the engine does not step for a connector's own work")
def test_requests_finish_although_saves_hold_the_blocks_of_those_that_are_preempted(pytestconfig):
    variant = server("kv_both", long_prefill_threshold=5, windows=(None,), recurrent=False)
    assert (
        faults(pytestconfig, variant, at_once, lambda scenario: with_slow_saves(Simulation(scenario))) == {}
    )


@pytest.mark.skipif(stock_limits.before("0.30"), reason="the scheduler cannot make a running request wait")
def test_a_lone_request_waits_for_the_saves_of_blocks_that_have_left_its_window():
    setup = Setup(pool=13, windows=(None, 6), token_budget=4, transfer=peer.transfer())
    assert with_slow_saves(prepare(setup, job("a", 29, 2))).run().preemptions == 1


@pytest.mark.skipif(stock_limits.before("0.35"), reason="these seeds were drawn for later releases")
@pytest.mark.parametrize("seed", [8, 17])
def test_a_pause_that_waits_for_queued_sessions_ends_although_they_hold_the_whole_pool(seed):
    scenario = schedules.scenario(seed, server(prefix_caching=True), True, as_session)
    assert "wait" in {pause.mode for pause in scenario.pauses}
    Simulation(scenario).run()
