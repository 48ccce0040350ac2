"""Unusual hand-offs that a stock server loads rightly, and vLLM's own request to release one."""

import asyncio
import contextlib
import itertools
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.connectors.nixl.blocks import PATCH as BLOCKS
from kv_patches.runtime import Intervention
from kv_patches.runtime.build import Build
from kv_patches.transfer.handoff import admissions
from kv_patches.verify.harness.handoff import completions
from kv_patches.verify.harness.handoff.nixl import TO_PREFILL, RoutedNixl
from kv_patches.verify.harness.handoff.pairs import SETUP, unchecked
from kv_patches.verify.harness.nixl.ranks import KEYS_APART

pytestmark = pytest.mark.patch("worker.nixl-parameters")
UNCACHED = replace(SETUP, prefix_caching=False)
EITHER_PEER = pytest.mark.parametrize("stock", ["", "kv_producer"])


def prompt(start, length=10):
    return list(range(start, start + length))


def decode(pair, tokens, hand_off):
    """The outcome, and how many tokens the decode server computes in its first step."""
    with pair.counting_prefill() as chunks:
        return pair.finish(pair.post(pair.decode, {"prompt": tokens}, hand_off)).outcome, *chunks


@EITHER_PEER
@pytest.mark.parametrize(
    "setup", [SETUP, UNCACHED, replace(UNCACHED, windows=(None, 8))], ids=["prefix cache", "none", "window"]
)
def test_a_prompt_with_the_prefill_legs_token_appended_is_loaded(stock, setup):
    with RoutedNixl(setup, stock) as pair:
        for length in (7, 8, 9, 10, 8, 15, 16, 17):
            hand_off = pair.hand_off({"prompt": prompt(1, length)})
            if stock and len(setup.windows) > 1 and "remote_num_tokens" not in hand_off:
                pytest.skip("nothing says how many tokens such a hand-off has")
            assert decode(pair, [*prompt(1, length), 77], hand_off) == ("right", 1), length
            assert decode(pair, [*prompt(1, length), 77, 5], None)[0] == "right"
        assert pair.taken_blocks() == (0, 0)


def test_a_prefill_leg_that_ran_on_is_loaded_while_its_blocks_are_the_prompts():
    with RoutedNixl(replace(UNCACHED, async_scheduling=False)) as pair:
        for answered, computed in ((3, 1), (8, 9)):
            leg = pair.finish(
                pair.post(pair.prefill, {"prompt": prompt(1, 9), "max_tokens": answered}, TO_PREFILL)
            )
            assert decode(pair, prompt(1, 9), leg.hand_off) == ("right", computed)


def test_a_field_that_the_connector_can_do_without_may_have_any_type():
    with RoutedNixl(UNCACHED) as pair:
        for name in ("remote_num_tokens", "remote_block_size", "remote_blocks_expiry_time"):
            hand_off = {**pair.hand_off({"prompt": prompt(1)}), name: "10"}
            assert decode(pair, prompt(1), hand_off) == ("right", 1), name
        hand_off = pair.hand_off({"prompt": prompt(1)})
        [hand_off["remote_block_ids"]] = hand_off["remote_block_ids"]
        assert decode(pair, prompt(1), hand_off) == ("right", 1)


def without_size(pair, tokens):
    return {
        name: each for name, each in pair.hand_off({"prompt": tokens}).items() if name != "remote_num_tokens"
    }


@pytest.mark.parametrize("block_size", [4, 2])
def test_a_hand_off_that_gives_no_size_is_not_loaded_with_too_many_of_its_servers_blocks(block_size):
    with RoutedNixl(UNCACHED) as pair:
        with unchecked(True):
            pair.prefill = pair.fleet.start("kv_producer", replace(UNCACHED, block_size=block_size)).server
        assert decode(pair, prompt(50, 12), without_size(pair, prompt(1, 21))) == ("right", 12)


def test_a_hand_off_that_gives_no_size_is_loaded_from_a_server_with_smaller_blocks():
    if any(sign.holds(Build.installed()) for sign in BLOCKS.not_needed.values()):
        pytest.skip("this release declines such a read itself")
    with RoutedNixl(UNCACHED) as pair:
        with unchecked(True):
            pair.prefill = pair.fleet.start("kv_producer", replace(UNCACHED, block_size=2)).server
        call = pair.post(pair.decode, {"prompt": prompt(1, 12)}, without_size(pair, prompt(1, 12)))
        pair.run(lambda: call.requests[0].num_computed_tokens)
        assert call.requests[0].status.name == "WAITING_FOR_REMOTE_KVS"
        if not KEYS_APART:  # Or the worker cannot rearrange the CPU's cache.
            assert pair.finish(call).outcome == "right"


def fail_next_read(pair):
    """As if the prefill server could not be reached for a moment."""
    worker = pair.decode.executor.ranks[0].connector.connector_worker
    return mock.patch.object(worker.nixl_wrapper, "make_prepped_xfer", side_effect=RuntimeError("no path"))


def test_a_leg_whose_first_try_could_not_read_is_loaded_at_the_second():
    with RoutedNixl(UNCACHED, kv_load_failure_policy="fail") as pair:
        hand_off = pair.hand_off({"prompt": prompt(1)})
        with fail_next_read(pair):
            assert decode(pair, prompt(1), hand_off) == ("error",)
        assert (decode(pair, prompt(1), hand_off), pair.taken_blocks()) == (("right", 1), (0, 0))


def clean_up(pair, hand_off):
    from vllm.v1.engine.async_llm import AsyncLLM

    if not hasattr(AsyncLLM, "notify_kv_transfer_request_rejected"):
        pytest.skip("this release sends no such request")

    async def add(request):
        pair.decode.core.add_request(*pair.decode.core.preprocess_add_request(request))

    front = SimpleNamespace(engine_core=SimpleNamespace(add_request_async=add))
    asyncio.run(AsyncLLM.notify_kv_transfer_request_rejected(front, "rejected", hand_off))


@pytest.mark.parametrize("first_try", ["none", "answered", "failed"])
def test_vllms_clean_up_request_releases_the_hand_off_and_is_no_refusal(first_try):
    with RoutedNixl(UNCACHED, kv_load_failure_policy="fail") as pair:
        pair.route({"prompt": prompt(2)})  # An idle engine would not finish a first handshake.
        hand_off = pair.hand_off({"prompt": prompt(1)})
        if first_try != "none":
            with fail_next_read(pair) if first_try == "failed" else contextlib.nullcontext():
                decode(pair, prompt(1), hand_off)
        with (
            mock.patch.object(admissions, "UNUSABLE") as count,
            mock.patch.object(admissions, "logger") as log,
        ):
            clean_up(pair, hand_off)
            clean_up(pair, {"do_remote_prefill": True})
            pair.run(lambda: False, steps=10)
        assert (list(pair.prefill.scheduler.requests), count.mock_calls, log.mock_calls) == ([], [], [])
        assert decode(pair, prompt(1), hand_off) == ("right", 10)


def test_the_clean_up_of_one_try_does_not_release_what_the_next_has_yet_to_read():
    with RoutedNixl(UNCACHED, stock="kv_producer") as pair, pair.counting_prefill() as chunks:
        crowd = pair.post(pair.decode, {"prompt": prompt(30, 84), "max_tokens": 10})
        hand_off = pair.hand_off({"prompt": prompt(1)})
        call = pair.post(pair.decode, {"prompt": prompt(1, 10)}, hand_off)
        clean_up(pair, hand_off)
        pair.run(lambda: False, steps=4)
        assert (len(pair.prefill.scheduler.requests), call.done) == (1, False)
        assert (pair.finish(call).outcome, pair.finish(crowd).outcome, chunks[-1]) == ("right", "right", 1)


@pytest.mark.parametrize("steps", range(3))
def test_a_client_that_leaves_during_its_load_is_counted_as_no_fault(steps):
    with RoutedNixl(UNCACHED) as pair:
        pair.route({"prompt": prompt(2)})
        hand_off = pair.hand_off({"prompt": prompt(1)})
        call = pair.post(pair.decode, {"prompt": prompt(1)}, hand_off)
        pair.run(lambda: False, steps)
        with mock.patch.object(Intervention, "record", autospec=True) as counted:
            call.abort()
            clean_up(pair, hand_off)
            assert pair.taken_blocks() == (0, 0)
        assert [each.args[0].name for each in counted.call_args_list] == []


def test_a_request_id_that_is_used_again_is_loaded_though_it_gets_the_same_blocks():
    """A client has one X-Request-Id, and the servers have VLLM_DISABLE_REQUEST_ID_RANDOMIZATION."""
    with (
        RoutedNixl(replace(UNCACHED, pool=4)) as pair,
        mock.patch.object(completions, "_numbers", itertools.repeat(7)),
    ):
        for _ in range(6):
            assert decode(pair, prompt(1), pair.hand_off({"prompt": prompt(1)})) == ("right", 1)
            assert pair.taken_blocks() == (0, 0)


@EITHER_PEER
def test_a_decode_server_that_computes_more_of_the_prompts_end_loads_the_rest(stock):
    """As with multi-module MTP, if it drafts more tokens than the prefill server."""
    with RoutedNixl(UNCACHED, stock) as pair:
        half = pair.decode.scheduler.connector.connector_scheduler
        if not hasattr(half, "_prefill_backoff"):
            pytest.skip("in this release, only a recurrent state makes a load stop short")
        half._prefill_backoff = lambda: 2
        # Blocks are paired from the end, so the load must reach into the last one.
        for length, computed in ((11, 2), (12, 2), (13, 13), (14, 14)):
            hand_off = pair.hand_off({"prompt": prompt(1, length)})
            assert decode(pair, prompt(1, length), hand_off) == ("right", computed)
        if not stock:
            assert decode(pair, prompt(2, 12), pair.hand_off({"prompt": prompt(1, 12)})) == ("right", 12)
