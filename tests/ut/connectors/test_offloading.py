"""`OffloadingConnector` in the cases that a seed rarely draws."""

import inspect
from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.distributed.kv_transfer.kv_connector import factory
from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector

from kv_patches.connectors.offloading.saves import held_tail
from kv_patches.runtime import wrap
from kv_patches.runtime.errors import StartupRefused
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.cache.offloading import OffloadingSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Scenario
from tests.ut.simulation.stock_limits import before

SETUP = Setup(async_scheduling=False)
FIRST = job("a", 13, 1)
AGAIN = job("b", 0, 2, prompt=FIRST.prompt, arrives=8)


def prepare(*jobs, setup=SETUP, **options):
    return OffloadingSimulation(Scenario(setup, jobs), CacheOptions(**options))


def test_an_abort_between_prefill_chunks_offloads_only_what_was_computed():
    run = prepare(replace(FIRST, aborts=2), AGAIN, setup=replace(SETUP, token_budget=4)).run()
    assert run.loaded_blocks == 2


def test_a_block_that_ends_with_the_last_sampled_token_is_not_offloaded():
    run = prepare(job("a", 6, 2), extra=(("offload_prompt_only", False),)).run()
    assert run.checked_blocks == 1


@pytest.mark.parametrize(("policy", "errors"), [("recompute", set()), ("fail", {"b"})])
def test_a_failed_load_ends_as_the_policy_says(policy, errors):
    run = prepare(FIRST, AGAIN, failing_loads=1, policy=policy).run()
    assert (run.failed_copies, run.errors) == (1, errors)


def test_what_one_rank_failed_to_save_is_never_used():
    run = prepare(FIRST, AGAIN, setup=replace(SETUP, pp=2))
    run.copiers[1]._saves._failing = 1
    if before("0.21"):  # The chunk stays on offer, and its load fails.
        run.new_blocks = list
    assert run.run().failed_copies
    assert not run.loaded_blocks or before("0.21")


@pytest.mark.skipif(before("0.25"), reason="these have one method for both")
@pytest.mark.parametrize("method", ["submit_load", "submit_store"])
def test_a_copy_that_is_refused_costs_a_recomputation(method):
    run, refused = prepare(FIRST, AGAIN), []
    wrap(run.copiers[0], method, lambda submit, job_id: refused.append(job_id))
    assert not run.run().loaded_blocks
    assert refused


@pytest.mark.parametrize(
    ("own", "true", "held"),
    [([4, 5], [4, 5], 2), ([4, 5], [0, 5], 1), ([0, 5], [0, 5], 1), ([4, 5], [4, 9], 0), ([4, 5], [0, 0], 0)],
)
def test_a_chunk_is_held_from_its_end_up_to_the_first_block_that_is_gone(own, true, held):
    assert held_tail(own, true) == held


@pytest.mark.parametrize("ticks", [0, 6])
def test_a_new_request_may_take_the_id_of_one_whose_save_is_under_way(ticks):
    run = prepare(FIRST, job("b", 9, 8, request_id="a"), ticks=(ticks,)).run()
    assert run.checked_blocks >= 3 + 2  # The first releases also save the answer.


def test_a_request_that_is_preempted_before_its_failed_load_is_heard_of_offers_none_of_it():
    spoiled = job("b", 8, 2, Transfers(Load(4, sync=True, fails_on=(0,))))
    assert prepare(job("a", 4, 4), spoiled, setup=Setup(pool=4), beside_peer=True).run().preemptions


WITHIN_A_STEP = (("sync_load_budget_bytes", 1 << 20),)
has_sync_loads = pytest.mark.skipif(before("0.33"), reason="every load is asynchronous")


@has_sync_loads
@pytest.mark.parametrize(("policy", "errors"), [("recompute", set()), ("fail", {"b"})])
def test_a_failed_load_within_a_step_ends_as_the_policy_says(policy, errors):
    run = prepare(FIRST, AGAIN, failing_loads=1, policy=policy, extra=WITHIN_A_STEP).run()
    assert (run.failed_copies, run.errors) == (1, errors)


@has_sync_loads
def test_a_recurrent_state_is_loaded_before_the_step_that_goes_on_from_it():
    setup = replace(SETUP, recurrent=True, prefix_caching=True)
    scenario = Scenario(setup, (FIRST, AGAIN), resets=(7,))
    assert OffloadingSimulation(scenario, CacheOptions(extra=WITHIN_A_STEP)).run().loaded_blocks


def test_a_failed_asynchronous_load_of_another_connector_discards_no_save():
    failing = job("c", 9, 1, Transfers(Load(8, fails_on=(0,))))
    assert (
        prepare(FIRST, failing, replace(AGAIN, arrives=20), ticks=(6,), beside_peer=True).run().loaded_blocks
        == 3
    )


def test_a_block_that_ends_with_the_stop_token_is_not_offloaded_though_a_step_in_flight_has_that_token():
    asked = job("a", 6, 9)
    asked = replace(asked, stops=(asked.alone()[1],))
    run = prepare(
        asked, setup=replace(SETUP, async_scheduling=True), extra=(("offload_prompt_only", False),)
    ).run()
    assert run.checked_blocks == 1


@pytest.mark.skipif(not before("0.21"), reason="the connector counts blocks rightly with DCP")
def test_a_server_that_would_miscount_blocks_with_dcp_does_not_start():
    def with_dcp(make, setup):
        config = make(setup)
        config.parallel_config = engine.changed(config.parallel_config, decode_context_parallel_size=2)
        return config

    transfer = prepare().setup.transfer
    with (
        wrap(engine, "make_config", with_dcp),
        mock.patch.object(factory, "supports_hma", lambda connector: True),
        pytest.raises(StartupRefused, match=r"vLLM 0\.21\.0"),
    ):
        engine.make_scheduler(replace(SETUP, transfer=transfer))


class WithItsOwnWorker(offloading_connector.OffloadingConnector):
    """As vllm-ascend's from 0.27, it replaces the worker that vLLM's class has built."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        if first := self.connector_worker:
            configs = [vllm_config, kv_cache_config]
            wanted = len(inspect.signature(type(first)).parameters) - 1
            self.connector_worker = type(first)(first.spec, *configs[len(configs) - wanted :])


@pytest.mark.parametrize("failing_loads", [0, 1])
def test_a_subclass_may_replace_the_worker(failing_loads):
    with mock.patch.dict(factory.KVConnectorFactory._registry, OffloadingConnector=lambda: WithItsOwnWorker):
        run = prepare(FIRST, AGAIN, failing_loads=failing_loads, policy="fail").run()
    assert (run.loaded_blocks, run.errors) == (3, {"b"} if failing_loads else set())
