"""A `kv_producer` that loads, from a store or through a `MultiConnector`'s child."""

import inspect

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.runtime import state_of, wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.adapter import Adapter
from kv_patches.verify.harness import engine, peer
from kv_patches.verify.harness.engine import Setup, free_blocks
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import prepare, simulate
from kv_patches.verify.worker.producer_deferred_free import STORE

pytestmark = pytest.mark.patch("worker.producer-deferred-free")

HANDS_OFF = peer.transfer("kv_producer")
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_buffer_device": "cpu"}


def beside(first, second):
    return peer.transfer("kv_producer", 2) | {"kv_connector_extra_config": {"connectors": [first, second]}}


@pytest.mark.parametrize("pp", [1, 2])
@pytest.mark.parametrize("store", [STORE, peer.transfer("kv_both"), peer.transfer("kv_consumer")])
def test_a_childs_load_gets_no_block_that_a_step_still_writes(store, pp):
    jobs = job("a", 8, 1, aborts=1), job("b", 7, 1, Transfers(Load(7, child=1)), arrives=1)
    assert simulate(Setup(pool=3, pp=pp, transfer=beside(HANDS_OFF, store)), *jobs).loaded == {"b": 6}


def test_one_missing_block_costs_one_preemption():
    jobs = [job(f"r{index}", 5 if index else 8, 3) for index in range(8)]
    assert simulate(Setup(pool=16, transfer=STORE), *jobs).preemptions == 1


def test_a_cache_reset_succeeds_with_a_step_in_flight():
    simulation = prepare(Setup(pool=8, prefix_caching=True, transfer=STORE), job("a", 7, 4))
    simulation.step()
    assert simulation.scheduler.reset_prefix_cache(reset_running_requests=True)


@pytest.mark.parametrize("transfer", [HANDS_OFF, beside(HANDS_OFF, HANDS_OFF)])
def test_a_producer_that_only_hands_off_frees_at_once(transfer):
    simulation = prepare(Setup(pool=8, prefix_caching=True, transfer=transfer), job("a", 7, 4))
    simulation.step()
    simulation.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert free_blocks(simulation.scheduler) == 8


def test_a_nixl_producer_defers_its_frees_since_a_request_can_make_it_load():
    scheduler = engine.make_scheduler(Setup(transfer=NIXL))
    request = engine.make_request(Setup(), "a", [1] * 9, 1)
    request.kv_transfer_params = {"do_remote_prefill": True}
    half = scheduler.connector.connector_scheduler
    assert inspect.unwrap(type(half).get_num_new_matched_tokens)(half, request, 0) == (9, True)
    assert state_of(scheduler, Adapter).frees or releases.defers_frees(scheduler)


def test_the_connector_hears_of_preemptions_once_in_each_step_of_the_v2_runner():
    run, heard = prepare(Setup(v2_runner=True, transfer=peer.transfer()), job("a", 7, 4)), []
    connector = run.server.executor.ranks[0].connector
    wrap(connector, "handle_preemptions", lambda handle, metadata: heard.append(metadata))
    run.run()
    assert len(heard) == len(set(map(id, heard)))
