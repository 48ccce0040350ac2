from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.scheduler.failed_loads import FAILED_LOADS
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import simulate

pytestmark = pytest.mark.patch("worker.failed-loads")

FAILS = Load(16, sync=True, fails_on=(1,), fails_from=8)
PROMPT = tuple(range(20))


@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize("windows", [(None,), (8,), (None, 8)])
@pytest.mark.parametrize("ranks", [(1,), (0, 1, 2, 3)], ids=["one rank", "all ranks"])
@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("overlap", [True, False])
def test_a_failed_load_ends_as_the_policy_says(policy, windows, ranks, sync, overlap):
    setup = Setup(tp=4, async_scheduling=overlap, windows=windows, transfer=peer.transfer(policy=policy))
    load = replace(FAILS, sync=sync, fails_on=ranks, fails_from=12, ticks=(1, 2, 3))
    before = FAILED_LOADS.count
    simulation = simulate(setup, job("a", 20, 4, Transfers(load)), job("b", 9, 6))
    assert simulation.errors == ({"a"} if policy == "fail" else set())
    assert len(simulation.clients[0].stream) == (0 if policy == "fail" else 4)
    assert FAILED_LOADS.count == before + 1


@pytest.mark.parametrize("sync", [True, False])
def test_a_load_that_always_fails_is_tried_once(sync):
    load = replace(FAILS, sync=sync, fails_from=0, again=True)
    assert len(simulate(Setup(tp=2), job("a", 20, 4, Transfers(load))).peer.failed) == 1


@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_the_bad_blocks_of_an_aborted_request_leave_the_prefix_cache(policy):
    setup = Setup(tp=2, prefix_caching=True, transfer=peer.transfer(policy=policy))
    aborted = job("a", 20, 4, Transfers(FAILS), prompt=PROMPT, aborts=1)
    assert not simulate(setup, aborted, job("b", 20, 4, prompt=PROMPT, arrives=5)).errors


@pytest.mark.parametrize("overlap", [True, False])
def test_a_request_that_shares_the_bad_blocks_does_not_read_them_before_they_are_computed(overlap):
    setup = Setup(tp=2, prefix_caching=True, async_scheduling=overlap, long_prefill_threshold=4)
    simulate(setup, job("a", 20, 4, Transfers(FAILS), prompt=PROMPT), job("b", 20, 4, prompt=PROMPT))


def test_the_output_of_a_request_that_was_preempted_before_the_report_is_dropped():
    # A producer defers no frees, so it preempts with the step in flight.
    setup = Setup(tp=2, pool=6, transfer=peer.transfer(role="kv_producer"))
    assert simulate(setup, job("a", 4, 3), job("b", 20, 1, Transfers(FAILS))).preemptions


def test_an_async_load_keeps_its_valid_prefix():
    simulation = simulate(
        Setup(tp=2, token_budget=12), job("a", 20, 1, Transfers(replace(FAILS, sync=False)))
    )
    whole = simulate(Setup(tp=2, token_budget=12), job("a", 20, 1, Transfers(Load(16, fails_on=(1,)))))
    assert simulation.tick == whole.tick - 1


def test_the_v2_runner_gets_the_request_again_since_it_cannot_rewind():
    setup = Setup(tp=2, async_scheduling=False, v2_runner=True)
    assert simulate(setup, job("a", 20, 4, Transfers(FAILS))).preemptions == 1
