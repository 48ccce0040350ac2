"""Shuffled reports, aborts, preemptions and failures, on 1 to 8 ranks.

The scheduler, the aggregator and `MultiConnector` are real. `TransferSimulation.run` holds the checks.
"""

import pytest
from hypothesis import Phase, given, settings, strategies

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.transfer_simulation import TransferSimulation, job, prepare, wired
from kv_patches.verify.harness.wire import WireConnector
from tests.ut import each_scheduler
from tests.ut.heap import strings_reachable_from
from tests.ut.worker.transfers.random_transfers import scenario

pytestmark = pytest.mark.patch("worker.block-ownership")


@settings(max_examples=200, phases=[Phase.generate])
@given(strategies.randoms(use_true_random=True))
def test_every_request_ends_as_it_should_and_no_block_is_freed_early_or_lost(random):
    TransferSimulation(scenario(random)).run()


@settings(max_examples=15, phases=[Phase.generate])
@given(strategies.randoms(use_true_random=True))
def test_nothing_is_kept_for_a_request_that_is_gone(random):
    simulation = TransferSimulation(scenario(random)).run()
    # Under MultiConnector, a rank keeps a repeated report for as many steps as can be in flight.
    if any(each.plan.echo or each.plan.stutter for each in simulation.scenario.jobs):
        simulation.serve([job("next", 4, 16)])
    kept = strings_reachable_from(
        simulation.scheduler, simulation.aggregator, *simulation.ranks, skip=[WireConnector]
    )
    assert not kept & {each.id for each in simulation.scenario.jobs}


def test_the_search_for_kept_requests_sees_into_the_patches():
    simulation = prepare(Setup(transfer=wired(children=2)), job("live", 8, 9))
    for _ in range(3):
        simulation.step()
    assert "live" in strings_reachable_from(simulation.ranks[0], skip=[WireConnector])


@pytest.mark.slow
@pytest.mark.parametrize("patches", ["all", "all,-scheduler,scheduler.ascend-job-queue"])
def test_every_scheduler_passes_with_the_scheduler_patches_and_without(patches):
    for scheduler, report in each_scheduler.run(scenario.__module__, 60, patches).items():
        assert report["failures"] == {}, scheduler
