"""Two servers that disagree about a request, with each of vLLM's connectors."""

import functools
from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.transfer.handoff import fingerprint
from kv_patches.verify.harness.handoff.mooncake import RoutedMooncake
from kv_patches.verify.harness.handoff.nixl import RoutedNixl
from kv_patches.verify.harness.handoff.pairs import SETUP
from kv_patches.verify.harness.server import answers

pytestmark = pytest.mark.patch("worker.nixl-parameters", "worker.mooncake-parameters")
PAIRS = {
    "nixl": RoutedNixl,
    "mooncake": RoutedMooncake,
    "nixl under multi": functools.partial(RoutedNixl, beside=[]),
    "mooncake under multi": functools.partial(RoutedMooncake, beside=[]),
}
ALONE = pytest.mark.parametrize("make", [RoutedNixl, RoutedMooncake])
EACH = pytest.mark.parametrize("make", PAIRS.values(), ids=PAIRS)


def prompt(start, length=10):
    return list(range(start, start + length))


def odd_bodies():
    return [
        {"prompt": [prompt(1), prompt(2)]},
        {"prompt": [prompt(3, 5), prompt(4, 14)]},
        {"prompt": [prompt(5), prompt(5)]},
        {"prompt": prompt(6), "n": 3},
        {"prompt": [prompt(7), prompt(8)], "n": 2},
        {"prompt": prompt(9), "prompt_logprobs": 0},
        {"prompt": prompt(10), "stop_token_ids": answers.answer(prompt(10), 1)},
        {"prompt": [11]},
    ]


def ask_again(pair, *prompts):
    """With no hand-off, so whatever the prefix cache has kept shows."""
    return {pair.finish(pair.post(pair.decode, {"prompt": [*each, 1]})).outcome for each in prompts}


@EACH
def test_each_kind_of_body_gets_its_own_answer_and_leaks_nothing(make):
    with make() as pair:
        for body in odd_bodies():
            assert (pair.route(body).outcome, pair.taken_blocks()) == ("right", (0, 0)), body
            prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
            assert ask_again(pair, *prompts) == {"right"}


@ALONE
@pytest.mark.parametrize("stock", ["", "kv_producer", "kv_consumer"])
def test_a_healthy_request_is_loaded_whichever_side_is_stock(make, stock):
    with make(stock=stock) as pair, pair.counting_prefill() as chunks:
        for length in (8, 10, 13):
            assert pair.route({"prompt": prompt(1, length), "logprobs": 0}).outcome == "right"
        assert (chunks, pair.taken_blocks()) == ([1, 1, 1], (0, 0))


@ALONE
def test_a_stock_prefill_server_cannot_make_a_list_or_prompt_logprobs_go_wrong(make):
    with make(replace(SETUP, pool=64), stock="kv_producer") as pair:
        for body in odd_bodies()[:6]:
            assert pair.route(body).outcome == "right", body


@EACH
def test_the_kv_of_another_prompt_is_never_used_and_is_freed(make):
    with make(kv_load_failure_policy="recompute") as pair:
        for start, (theirs, ours) in enumerate([(12, 12), (12, 16), (16, 12), (10, 11), (11, 10), (3, 21)]):
            asked = prompt(50 + start, ours)
            answer = pair.route({"prompt": prompt(start, theirs)}, {"prompt": asked})
            assert (answer.outcome, pair.taken_blocks(), ask_again(pair, asked)) == (
                "right",
                (0, 0),
                {"right"},
            )


@ALONE
def test_a_prompt_that_differs_only_in_its_last_token_leaves_nothing_in_the_prefix_cache(make):
    with make(kv_load_failure_policy="recompute") as pair, pair.counting_prefill() as chunks:
        assert pair.route({"prompt": prompt(1, 8)}, {"prompt": [*prompt(1, 7), 99]}).outcome == "right"
        assert chunks == [8]


@ALONE
def test_a_decode_prompt_may_go_on_from_the_prefill_servers(make):
    with make(kv_load_failure_policy="recompute") as pair:
        for start, more in ((1, 1), (2, 4)):
            answer = pair.route({"prompt": prompt(start)}, {"prompt": prompt(start, 10 + more)})
            assert (answer.outcome, pair.taken_blocks()) == ("right", (0, 0))


def test_mooncake_fails_the_load_of_another_prompt_as_the_policy_says():
    with RoutedMooncake(kv_load_failure_policy="fail") as pair:
        assert pair.route({"prompt": prompt(1)}, {"prompt": prompt(2)}).outcome == "error"
        assert (pair.taken_blocks(), ask_again(pair, prompt(2))) == ((0, 0), {"right"})


@pytest.mark.parametrize("stops", [False, True])
def test_mooncake_sends_only_the_prompt_of_a_prefill_leg_that_ran_on(stops):
    with RoutedMooncake() as pair, pair.counting_prefill() as chunks:
        body = {
            "prompt": prompt(1),
            "max_tokens": 9,
            "stop_token_ids": answers.answer(prompt(1), 7)[6 : 6 + stops],
        }
        sending, pulling = pair.legs()
        pair.post(pair.prefill, body, sending)
        assert pair.finish(pair.post(pair.decode, body, pulling)).outcome == "right"
        assert (chunks, pair.taken_blocks()) == ([1], (0, 0))


@pytest.mark.parametrize("beside", [None, []])
def test_a_half_that_goes_to_the_wrong_mooncake_server_is_computed_there(beside):
    with RoutedMooncake(beside=beside) as pair:
        sending, pulling = pair.legs()
        assert pair.finish(pair.post(pair.decode, {"prompt": prompt(1)}, sending)).outcome == "right"
        assert pair.finish(pair.post(pair.prefill, {"prompt": prompt(2)}, pulling)).outcome == "right"
        assert pair.taken_blocks() == (0, 0)


def test_a_mooncake_prefill_leg_that_is_sent_twice_is_held_once_and_its_id_can_be_used_again():
    with RoutedMooncake() as pair, pair.counting_prefill() as chunks:
        sending, pulling = pair.legs()
        for start in (1, 2):
            for _ in range(2):
                pair.finish(pair.post(pair.prefill, {"prompt": prompt(start), "max_tokens": 1}, sending))
            assert pair.finish(pair.post(pair.decode, {"prompt": prompt(start)}, pulling)).outcome == "right"
            assert pair.taken_blocks() == (0, 0)
        assert chunks == [1, 1]


def test_a_nixl_hand_off_that_goes_back_to_its_own_server_does_not_kill_it():
    with RoutedNixl() as pair:
        body = {"prompt": prompt(1)}
        assert pair.finish(pair.post(pair.prefill, body, pair.hand_off(body))).outcome in ("right", "error")
        assert pair.route({"prompt": prompt(2)}).outcome == "right"


def test_a_nixl_leg_that_comes_again_does_not_read_blocks_that_have_been_reused():
    with RoutedNixl(replace(SETUP, prefix_caching=False), stock="kv_producer") as pair:
        body = {"prompt": prompt(1)}
        hand_off = pair.hand_off(body)
        for _ in range(2):
            assert pair.finish(pair.post(pair.decode, body, hand_off)).outcome == "right"
            pair.fleet.overwrite(pair.fleet.nodes[0])


def test_a_stock_nixl_hand_off_of_another_size_is_not_loaded():
    with RoutedNixl(stock="kv_producer") as pair:
        for start, (theirs, ours) in enumerate([(21, 12), (26, 9)]):
            answer = pair.route({"prompt": prompt(start, theirs)}, {"prompt": prompt(50 + start, ours)})
            assert (answer.outcome, pair.taken_blocks()) == ("right", (0, 0))
        assert pair.route({"prompt": prompt(7, 8)}, {"prompt": prompt(7, 14)}).outcome == "right"


@ALONE
def test_text_in_place_of_the_parameters_is_ignored(make):
    with make() as pair:
        body = {"prompt": prompt(1), "vllm_xargs": {"kv_transfer_params": "text"}}
        assert {pair.finish(pair.post(each, body)).outcome for each in (pair.prefill, pair.decode)} == {
            "right"
        }


@ALONE
def test_a_hybrid_model_is_loaded_and_checked(make):
    with make(replace(SETUP, windows=(None, 8)), kv_load_failure_policy="recompute") as pair:
        if not hasattr(pair.decode.scheduler.connector, "request_finished_all_groups"):
            pytest.skip("this release's connector takes one cache group")
        with pair.counting_prefill() as chunks:
            assert pair.route({"prompt": prompt(1, 13)}).outcome == "right"
        assert pair.route({"prompt": prompt(2, 13)}, {"prompt": prompt(3, 13)}).outcome == "right"
        assert (chunks, pair.taken_blocks()) == ([1], (0, 0))


@ALONE
def test_a_request_that_waits_for_blocks_has_its_prompt_read_once(make):
    with (
        make(replace(SETUP, pool=8)) as pair,
        mock.patch.object(fingerprint, "needed", wraps=fingerprint.needed) as read,
    ):
        crowd = pair.post(pair.decode, {"prompt": prompt(1, 17), "max_tokens": 15})
        assert pair.route({"prompt": prompt(50, 20)}).outcome == crowd.outcome == "right"
        assert read.call_count == 1


@pytest.mark.parametrize("n", [1, 2])
def test_nixl_still_loads_the_last_turn_of_a_conversation(n):
    extra = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}
    with RoutedNixl(replace(SETUP, prefix_caching=False), extra=extra) as pair:
        kept = pair.route({"prompt": prompt(1)}).hand_off
        if not kept:
            pytest.skip("this release keeps no KV on the decode server")
        second_turn = {"prompt": [*prompt(1), *answers.answer(prompt(1), 4), 5, 6], "max_tokens": 1}
        with pair.counting_prefill(pair.prefill) as chunks:
            assert pair.finish(pair.post(pair.prefill, {**second_turn, "n": n}, kept)).outcome == "right"
        assert (min(chunks), pair.taken_blocks()[1]) == (3, 0)


@ALONE
def test_a_prompt_that_is_cut_as_for_a_mamba_model_is_still_loaded(make):
    with make(replace(SETUP, prefix_caching=False)) as pair, pair.counting_prefill() as chunks:
        for server in (pair.prefill, pair.decode):
            server.scheduler.connector.connector_scheduler._has_mamba = True
        assert {pair.route({"prompt": prompt(1, length)}).outcome for length in (8, 9, 10)} == {"right"}
        assert chunks == [1, 1, 1]


def test_nixl_still_loads_with_draft_tokens():
    with RoutedNixl(replace(SETUP, draft_tokens=2)) as pair, pair.counting_prefill() as chunks:
        assert {pair.route({"prompt": prompt(length, length)}).outcome for length in (9, 10)} == {"right"}
        assert max(chunks) < 8
