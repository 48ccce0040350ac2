"""`NixlPushConnector`: the decode server registers its blocks, and the prefill server writes them."""

import time
from dataclasses import replace

import pytest

pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker")

from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import LEASE_S, REMOTE_DECODE, SETUP
from tests.ut.nixl.steps import any_policy, as_from_stock, assert_load_failed, assert_loaded, stock, warm
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("worker.nixl-parameters", "worker.nixl-peers")
LIMIT_S, PATIENCE_S = 2 * LEASE_S, 100
ROOMY = replace(SETUP, pool=64)


class Pair:
    def __init__(self, fleet, prefill=SETUP, decode=None, policy="fail", stock_side=None):
        options = {"kv_connector": "NixlPushConnector", "extra": {"push_registration_timeout": PATIENCE_S}}
        self.fleet = fleet
        with stock(stock_side == "prefill"):
            self.prefill = fleet.start("kv_producer", prefill, **options)
        with stock(stock_side == "decode"):
            self.decode = fleet.start(
                "kv_consumer", decode or prefill, kv_load_failure_policy=policy, **options
            )

    def prefill_leg(self, work):
        return self.prefill.send(work, REMOTE_DECODE | {"transfer_id": work.id})

    def decode_leg(self, work, **changes):
        """As from a router that knows the prefill server's address, and does not wait for its answer."""
        params = {
            "do_remote_prefill": True,
            "transfer_id": work.id,
            "remote_engine_id": self.prefill.connector.connector_scheduler.engine_id,
            "remote_request_id": work.id,
            "remote_host": "127.0.0.1",
            "remote_port": self.prefill.host.port,
            "tp_size": self.prefill.setup.tp,
        }
        return self.decode.send(work, params | changes)

    def finish(self, client):
        self.fleet.run(lambda: client.done)
        return client

    def at_once(self, work):
        self.prefill_leg(work)
        return self.finish(self.decode_leg(work))

    def answer_to(self, work):
        return self.finish(self.prefill_leg(work)).hand_off | {"transfer_id": work.id}

    def registered(self, work):
        client = self.decode_leg(work)
        self.fleet.wait(2)
        assert self.decode.taken_blocks
        return client


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 1), (1, 2), (2, 1)])
def test_a_healthy_pair_loads_in_either_order_of_the_legs(fleet, prefill_tp, decode_tp):
    if prefill_tp > decode_tp and before("0.26"):
        pytest.skip("this release waits only for the first writer")
    pair, late = Pair(fleet, replace(SETUP, tp=prefill_tp), replace(SETUP, tp=decode_tp)), job("b", 9, 4)
    assert_loaded(pair.at_once(job("a", 10, 4)))
    assert_loaded(fleet.ask(pair.decode, late, pair.answer_to(late)))
    fleet.check_drained()


@pytest.mark.parametrize("stock_side", [None, "prefill", "decode"])
@pytest.mark.parametrize("windows", [(None,), (None, 8)], ids=str)
def test_a_prefix_hit_or_a_window_gets_the_blocks_of_its_own_tokens(fleet, windows, stock_side):
    pair = Pair(fleet, replace(ROOMY, windows=windows), stock_side=stock_side)
    for name, (length, hit) in zip("adg", [(14, 8), (22, 4), (21, 0)], strict=True):
        warm(fleet, pair.decode, work := job(name, length, 4), hit)
        assert_loaded(pair.at_once(work))
    fleet.check_drained()


@pytest.mark.parametrize("windows", [(None,), (None, 8)], ids=str)
def test_a_prefill_leg_that_generates_several_tokens_writes_the_prompts_blocks(fleet, windows):
    pair, work = Pair(fleet, replace(ROOMY, windows=windows)), job("a", 15, 4)
    pair.prefill.send(work, REMOTE_DECODE | {"transfer_id": "a"}, max_tokens=8)
    warm(fleet, pair.decode, work, 4)
    assert_loaded(pair.finish(pair.decode_leg(work)))
    fleet.check_drained()


def test_a_prompt_with_the_prefill_legs_token_appended_loads_the_rest(fleet):
    pair, work = Pair(fleet), job("a", 12, 4)
    longer = replace(work, prompt=(*work.prompt, work.alone()[0]))
    warm(fleet, pair.decode, work, 4)
    assert_loaded(fleet.ask(pair.decode, longer, pair.answer_to(work)))
    fleet.check_drained()


@any_policy
def test_another_prompts_kv_is_not_written(fleet, policy):
    pair, work = Pair(fleet, policy=policy), job("a", 10, 4)
    pair.prefill_leg(replace(work, prompt=job("b", 10, 4).prompt))
    client = pair.decode_leg(work)
    fleet.wait(5, lambda: client.done)
    assert_load_failed(pair.finish(client), policy)
    fleet.check_drained(LEASE_S + 10)


def test_a_request_with_another_prompts_answer_is_computed(fleet):
    pair, work = Pair(fleet), job("a", 10, 4)
    assert fleet.ask(pair.decode, work, pair.answer_to(replace(work, prompt=job("b", 10, 4).prompt))).is_right
    fleet.check_drained(LEASE_S + 10)


def test_malformed_parameters_are_computed(fleet):
    pair = Pair(fleet)
    for name, changes in zip("ad", ({"remote_host": None}, {"tp_size": "x"}), strict=True):
        assert pair.finish(pair.decode_leg(job(name, 10, 4), **changes)).is_right
    assert fleet.ask(pair.decode, job("g", 10, 4), {"do_remote_prefill": True, "transfer_id": "g"}).is_right
    fleet.check_drained()


@pytest.mark.parametrize("sizes", [(4, 8), (8, 4)], ids=str)
def test_unequal_blocks_are_not_written(fleet, sizes):
    pair = Pair(fleet, *(replace(SETUP, block_size=size) for size in sizes))
    assert_load_failed(pair.at_once(job("a", 19, 4)))
    fleet.check_drained(LEASE_S + 10)


def test_the_blocks_return_when_the_client_leaves_and_a_later_leg_does_not_write_them(fleet):
    pair, work = Pair(fleet), job("a", 22, 4)
    pair.decode.abort(pair.registered(work))
    fleet.check_drained(5)
    [layer] = pair.decode.server.executor.stages[0].model.stack
    cache = layer.cache.copy()
    pair.finish(pair.prefill_leg(work))
    fleet.check_drained(LEASE_S + 10)
    assert (layer.cache == cache).all()


@any_policy
def test_a_load_ends_if_the_prefill_server_never_gets_the_request(fleet, policy):
    pair = Pair(fleet, policy=policy)
    client = pair.registered(job("a", 10, 4))
    fleet.wait(PATIENCE_S + LIMIT_S + 5, lambda: client.done)
    assert_load_failed(pair.finish(client), policy)
    fleet.check_drained(5)


def test_a_load_ends_at_the_limit_if_it_comes_after_the_lease(fleet):
    pair, work = Pair(fleet), job("a", 10, 4)
    answer = pair.answer_to(work)
    fleet.check_drained(LEASE_S + 10)
    client = pair.decode.send(work, answer)
    fleet.wait(LIMIT_S + 5, lambda: client.done)
    assert_load_failed(client)
    fleet.check_drained(5)


@pytest.mark.parametrize("stock_side", [None, "prefill"])
def test_a_prefill_leg_that_is_later_than_the_limit_is_loaded(fleet, stock_side):
    pair, work = Pair(fleet, stock_side=stock_side), job("a", 10, 4)
    client = pair.registered(work)
    fleet.wait(LIMIT_S + 20)
    pair.prefill_leg(work)
    assert_loaded(pair.finish(client))
    fleet.check_drained()


def test_the_blocks_stay_taken_on_both_sides_under_a_stalled_write(fleet):
    pair, work = Pair(fleet), job("a", 10, 4)
    with fleet.network.congested():
        pair.prefill_leg(work)
        client = pair.decode_leg(work)
        fleet.posted_reads()
        pair.decode.abort(client)
        fleet.wait(LIMIT_S + LEASE_S)
        assert pair.prefill.taken_blocks and pair.decode.taken_blocks
    fleet.check_drained(5)


def test_a_write_that_fails_ends_its_load(fleet):
    pair, work = Pair(fleet), job("a", 10, 4)
    fleet.network.fails_when_posted = lambda write: bool(write.notification)
    client = fleet.ask(pair.decode, work, pair.answer_to(work))
    fleet.wait(LEASE_S + LIMIT_S + 5, lambda: client.done)
    assert_load_failed(client)
    fleet.check_drained(5)


@pytest.mark.parametrize("stock_side", [None, "prefill"])
def test_the_blocks_return_when_the_prefill_server_dies(fleet, stock_side):
    pair = Pair(fleet, stock_side=stock_side)
    client = pair.registered(job("a", 10, 4))
    pair.prefill.kill()
    fleet.wait(LIMIT_S + 5, lambda: client.done)
    assert_load_failed(client)
    # A thread finds that the port is closed.
    fleet.wait(100, lambda: time.sleep(0.02) or not pair.decode.taken_blocks)
    fleet.check_drained()


@pytest.mark.parametrize("unknown", [None, ""])
def test_a_router_need_not_know_the_id_of_the_prefill_leg(fleet, unknown):
    pair, work = Pair(fleet), job("a", 10, 4)
    pair.prefill_leg(work)
    assert_loaded(pair.finish(pair.decode_leg(work, remote_request_id=unknown)))
    fleet.check_drained()


def test_a_prefill_server_with_pcp_writes_the_whole_prompt_of_a_leg_that_ran_on(fleet):
    """Each PCP rank has every token, so the scheduler's lists are those of one rank."""
    pair, work = Pair(fleet), job("a", 13, 4)
    pair.prefill.scheduler.vllm_config.parallel_config.prefill_context_parallel_size = 2
    pair.prefill.send(work, REMOTE_DECODE | {"transfer_id": "a"}, max_tokens=2)
    assert_loaded(pair.finish(pair.decode_leg(work)))


@pytest.mark.skipif(before("0.35"), reason="this release has no mamba_checkpoint_backoff")
def test_a_stock_prefill_server_may_stop_at_a_checkpoint(fleet):
    """The checkpoint's place is scripted, since the harness cannot transfer a Mamba state."""
    pair, work = Pair(fleet), job("a", 11, 4)
    for node in (pair.prefill, pair.decode):
        node.connector.connector_scheduler._num_prefill_backoff_tokens = lambda tokens: tokens % 4
    client = fleet.ask(pair.decode, work, as_from_stock(pair.answer_to(work)))
    assert client.is_right and client.started_at == 8
