"""Synchronous loads of a recurrent state, with prefix caching. `run` checks every answer."""

from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

import torch
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import single_type_kv_cache_manager as managers

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Scenario, Simulation
from kv_patches.verify.worker.moriio_loads import decode_server
from kv_patches.verify.worker.sync_mamba_loads import SETUP
from tests.ut.connectors.test_moriio import first_step, send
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


def with_states(setup):
    states = caches.MambaSpec(block_size=4, shapes=((4,), (4,)), dtypes=(torch.float32,) * 2)
    policy = managers.MambaManager.Params(enable_prefix_caching=True)
    layer = caches.KVCacheLayerConfig(caches.ManagerConfig(managers.MambaManager, policy), states)
    groups = [engine.cache_group(["layer.0"], 4), caches.KVCacheGroup.from_layers({"layer.1": layer})]
    return caches.KVCacheConfig(num_blocks=setup.pool + 1, kv_cache_tensors=[], kv_cache_groups=groups)


@pytest.mark.skipif(before("0.35"), reason="`with_states` is for the later form of a cache group")
def test_the_decode_benchmark_fills_a_state_that_ends_a_block():
    with mock.patch.object(engine, "make_cache_config", with_states):
        server = Driver(
            replace(SETUP, transfer={"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"})
        )
    server.add_request("a", range(9))
    assert server.scheduler.schedule().num_scheduled_tokens == {"a": 1}


@pytest.mark.skipif(before("0.35"), reason="MoRIIO does not order its read after the copy")
def test_moriio_reads_a_state_that_ends_a_block():
    with mock.patch.object(engine, "make_cache_config", with_states):
        server = decode_server(recurrent=True, prefix_caching=True)
    send(server, length=9, remote_block_ids=[[11, 12], [13]])
    computed, read = first_step(server)
    assert (computed, read.remote_block_ids) == (1, [[11, 12], [13, 13]])
