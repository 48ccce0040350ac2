"""Synchronous loads of a recurrent state, with prefix caching. `run` checks every answer."""

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Scenario, Simulation
from kv_patches.verify.worker.sync_mamba_loads import SETUP
from tests.ut.simulation.stock_limits import before

pytestmark = [
    pytest.mark.patch("worker.sync-mamba-loads"),
    pytest.mark.skipif(before("0.23"), reason="the scheduler takes no load for such a model"),
]


@pytest.mark.parametrize(
    ("length", "load", "loaded"),
    [
        (13, Load(8, sync=True), 0),
        (9, Load(8, sync=True), 0),
        (11, Load(10, sync=True), 10),
        (13, Load(8), 8),
    ],
)
def test_a_hit_is_computed_only_if_the_runner_would_copy_its_state_before_the_load(length, load, loaded):
    assert Simulation(Scenario(SETUP, (job("a", length, 2, Transfers(load)),))).run().loaded == {"a": loaded}
