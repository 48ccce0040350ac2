"""The stable vllm-ascend's copies of the scheduler keep their policies, and serve loads."""

from types import SimpleNamespace

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.verify.harness import peer
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.schedulers import variants
from kv_patches.verify.harness.simulation import simulate
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("scheduler.ascend-copies")
CONSUMER = peer.transfer("kv_consumer")


def on(scheduler, **settings):
    return variants()[f"vllm-ascend {scheduler}"](Setup(**settings))


def test_no_request_is_admitted_while_another_dp_rank_is_full():
    driver = Driver(on("balance", max_running=4, async_scheduling=False))
    driver.add_request("a", range(4), 9)
    driver.run_steps()
    driver.add_request("b", range(4), 9)
    driver.scheduler.balance_queue[0].fill_(4)
    driver.end_step(step := driver.scheduler.schedule())
    assert step.num_scheduled_tokens == {"a": 1}
    driver.scheduler.balance_queue[0].fill_(3)
    assert driver.scheduler.schedule().num_scheduled_tokens == {"a": 1, "b": 4}


def test_decodes_go_first_within_the_refined_budget():
    driver = Driver(on("dynamic-batch", async_scheduling=False, long_prefill_threshold=8))
    driver.add_request("long", range(40), 9)
    driver.add_request("short", range(2), 9)
    driver.run_steps()
    driver.scheduler.budget_refiner = SimpleNamespace(refine_budget=lambda running, budget: 5)
    assert driver.scheduler.schedule().num_scheduled_tokens == {"short": 1, "long": 4}
    assert driver.scheduler.max_num_scheduled_tokens == driver.setup.token_budget


@pytest.mark.parametrize("scheduler", ["balance", "dynamic-batch", "recompute"])
def test_a_request_goes_on_from_a_load_that_ends_within_a_block(scheduler):
    simulate(on(scheduler, transfer=CONSUMER), job("a", 11, 3, Transfers(Load(6, again=True))))


def test_a_request_that_is_sent_back_to_the_proxy_is_forgotten():
    setup = on("recompute", pool=3, prefix_caching=True, transfer=CONSUMER)
    simulation = simulate(setup, job("a", 4, 6), job("b", 4, 6))
    assert [client.cut_short for client in simulation.clients] == [False, True]


@pytest.mark.skipif(before("0.23"), reason="its padding reaches the model as -1")
@pytest.mark.parametrize("load", [Load(4, sync=True), Load(9, fails_on=(0,), fails_from=4), None], ids=str)
def test_padding_for_drafts_shifts_no_token_after_a_prefix_hit(load):
    setup = on("recompute", draft_tokens=1, prefix_caching=True, transfer=CONSUMER)
    first = job("a", 9, 3, Transfers(load))
    simulate(setup, first, job("b", 9, 3, prompt=first.prompt, arrives=12))


def test_a_loaded_prompt_still_gets_its_padding():
    driver = Driver(on("recompute", draft_tokens=2, transfer=CONSUMER))
    driver.add_request("a", range(8), 9, Transfers(Load(8)))
    driver.run_steps(finished_recving={"a"})
    assert driver.scheduler.schedule().scheduled_spec_decode_tokens == {"a": [-1, -1]}


@pytest.mark.skipif(before("0.23"), reason="it looks up every cache group together")
def test_a_hybrid_models_hit_needs_its_state_unless_a_load_brings_it():
    setup = on("recompute", recurrent=True, prefix_caching=True, async_scheduling=False, transfer=CONSUMER)
    simulate(
        setup,
        job("long", 0, 1, prompt=tuple(range(18))),
        job("short", 0, 3, prompt=tuple(range(10)), arrives=3),
    )
