"""The patches keep nothing of a request that is gone."""

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import Simulation, prepare
from tests.ut.heap import strings_reachable_from
from tests.ut.simulation import schedules

pytestmark = pytest.mark.patch("worker.block-ownership")


def kept_by(simulation):
    executor = simulation.server.executor
    roots = simulation.scheduler, executor.kv_output_aggregator, *(rank.connector for rank in executor.ranks)
    return strings_reachable_from(*roots, skip=[peer.PeerConnector])


@pytest.mark.parametrize("seed", range(1, 30, 2))
def test_nothing_is_kept_for_a_request_that_is_gone(seed):
    scenario = schedules.scenario(seed, lambda setup: setup)
    # Under MultiConnector, a rank keeps a repeated report for as many steps as can be in flight.
    later = [job(f"next{index}", 2, None if scenario.setup.pooling else 2) for index in range(8)]
    simulation = Simulation(scenario).run()
    for each in later:
        simulation.serve([each])
    assert not kept_by(simulation) & {each.id for each in scenario.jobs}


def test_the_search_for_kept_requests_sees_into_the_patches():
    simulation = prepare(Setup(transfer=peer.transfer(children=2)), job("live", 8, 9))
    for _ in range(3):
        simulation.step()
    assert "live" in strings_reachable_from(
        simulation.server.executor.ranks[0].connector, skip=[peer.PeerConnector]
    )
