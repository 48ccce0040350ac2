"""No step reaches a model runner in a form that it mishandles."""

from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness import peer
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import HAS_V1_RUNNER, Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.server.answers import VOCABULARY
from kv_patches.verify.harness.simulation import prepare, simulate
from tests.ut.simulation.stock_limits import before

DECODE_SERVER = peer.transfer("kv_consumer")


@pytest.mark.parametrize("pp", [2, 3])
def test_a_prefill_server_with_pp_outlives_a_dropped_output(pp):
    setup = Setup(pp=pp, pool=2, transfer=peer.transfer("kv_producer"))
    assert simulate(setup, job("a", 4, 2), job("b", 4, 1, peer.HAND_OFF)).preemptions


@pytest.mark.parametrize(
    ("settings", "grammar"),
    [
        ({"recurrent": True, "pool": 22}, False),
        ({"pool": 12}, False),
        ({"pool": 12, "v2_runner": True}, True),
    ],
    ids=["a hybrid model's state", "draft placeholders", "a grammar"],
)
def test_a_decode_server_with_drafts_runs_short_of_blocks(settings, grammar):
    jobs = [job(name, 5 + index, 14, grammar=grammar) for index, name in enumerate("abcd")]
    assert simulate(Setup(draft_tokens=2, transfer=DECODE_SERVER, **settings), *jobs).preemptions


def sitting_out(tick, setup, client):
    """As when the requests ahead of it use up a step's budget."""
    simulation = prepare(setup, client)
    for _ in range(tick):
        simulation.step()
    with mock.patch.object(simulation.scheduler, "max_num_scheduled_tokens", 0):
        simulation.step()
    return simulation.run()


@pytest.mark.patch("scheduler.runner-state")
@pytest.mark.parametrize("settings", [{}, {"recurrent": True}, {"v2_runner": True}], ids=str)
@pytest.mark.parametrize("tick", range(1, 5))
def test_a_request_with_drafts_sits_out_a_step(settings, tick):
    sitting_out(tick, Setup(draft_tokens=2, **settings), job("a", 5, 20, grammar=True))


@pytest.mark.skipif(not HAS_V1_RUNNER, reason="the V2 runner keeps them with the request")
def test_a_chunked_prefill_that_sits_out_a_step_keeps_its_prompt_logprobs():
    sitting_out(2, Setup(token_budget=4), job("a", 14, 2, prompt_logprobs=True))


def test_a_request_that_sits_out_a_step_of_a_long_pipeline_waits_for_its_token():
    assert not sitting_out(2, Setup(pp=3), job("a", 5, 8)).preemptions


@pytest.mark.patch("scheduler.streaming-input")
@pytest.mark.parametrize("model", [{"recurrent": True}, {"windows": (5,)}], ids=["hybrid", "window"])
def test_a_step_that_runs_past_the_end_of_a_turn_leaves_no_trace(model):
    turns = job("a", 8, 4, later_chunks=((1, 2, 3, 4), (5,)), stops=tuple(range(VOCABULARY)))
    simulate(Setup(**model), turns)


def test_an_embedding_whose_load_fails_is_computed_since_its_error_would_stop_the_api_server():
    setup = Setup(pooling=True, transfer=peer.transfer(policy="fail"))
    assert not simulate(setup, job("a", 9, None, Transfers(Load(8, fails_on=(0,))))).errors


@pytest.mark.skipif(not (HAS_V1_RUNNER and before("0.30")), reason="no patch defers or reuses frees here")
def test_a_deferred_free_does_not_make_a_prefix_look_common_to_all():
    driver = Driver(Setup(prefix_caching=True, transfer=DECODE_SERVER))
    for name, token in {"a": 1, "shares": 1, "other": 2}.items():
        driver.add_request(name, [token] * 9, 8)
    first = driver.scheduler.schedule()
    driver.scheduler.schedule()
    driver.end_step(first)
    driver.abort("shares")
    assert driver.scheduler.schedule().num_common_prefix_blocks == [0]
