from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA

from kv_patches.transfer.handoff import window
from kv_patches.verify.harness.handoff.mooncake import RoutedMooncake
from kv_patches.verify.harness.handoff.nixl import TO_PREFILL, RoutedNixl
from kv_patches.verify.harness.handoff.pairs import SETUP
from kv_patches.verify.harness.mooncake import fleet

pytestmark = pytest.mark.patch("worker.window-hand-off")
PAIRS = [RoutedNixl, RoutedMooncake][: 1 + issubclass(fleet.module.MooncakeConnector, SupportsHMA)]


@pytest.mark.parametrize("make", PAIRS)
@pytest.mark.parametrize(("size", "prefix_caching"), [(8, True), (6, False)])
def test_a_prompt_of_any_length_is_loaded_with_its_last_tokens_window(make, size, prefix_caching):
    setup = replace(SETUP, windows=(None, size), prefix_caching=prefix_caching)
    with make(setup) as pair, pair.counting_prefill() as chunks:
        # The second round has prefix hits, and ends at other places in a block.
        prompts = [[n] * n for n in range(10, 16)] + [[n] * (n + 5) for n in range(10, 14)]
        assert {pair.route({"prompt": each}).outcome for each in prompts} == {"right"}
        assert (set(chunks), pair.taken_blocks()) == ({1}, (0, 0))


@pytest.mark.parametrize("make", PAIRS)
@pytest.mark.parametrize("stock", ["kv_producer", "kv_consumer"])
def test_with_a_stock_peer_every_load_succeeds(make, stock):
    def unless_stock(scheduler, windows, patch=window.LastWindow):
        return (
            None if scheduler.vllm_config.kv_transfer_config.kv_role == stock else patch(scheduler, windows)
        )

    with (
        mock.patch.object(window, "LastWindow", unless_stock),
        make(replace(SETUP, windows=(None, 8))) as pair,
    ):
        outcomes = [pair.route({"prompt": [n] * n}).outcome for n in range(12, 16)]
        assert outcomes[:2] == ["right", "right"]
        assert set(outcomes) <= {"right", "wrong"}
        assert pair.taken_blocks() == (0, 0)


@pytest.mark.patch("worker.mooncake-parameters")
@pytest.mark.skipif(RoutedMooncake not in PAIRS, reason="This release's connector takes one cache group")
@pytest.mark.parametrize("more", [{"max_tokens": 9}, {"max_tokens": 9, "min_tokens": 6}])
def test_mooncake_pulls_the_prompts_window_if_the_router_lets_the_prefill_leg_go_on(more):
    with RoutedMooncake(replace(SETUP, windows=(None, 8))) as pair, pair.counting_prefill() as chunks:
        for length in range(14, 18):
            body, (sending, pulling) = {"prompt": [length] * length}, pair.legs()
            pair.post(pair.prefill, body | more, sending)
            assert pair.finish(pair.post(pair.decode, body, pulling)).outcome == "right"
        assert (set(chunks), pair.taken_blocks()) == ({1}, (0, 0))


@pytest.mark.patch("worker.nixl-parameters")
def test_a_nixl_hand_off_whose_window_has_moved_past_the_prompt_is_computed():
    with RoutedNixl(replace(SETUP, windows=(None, 8))) as pair:
        body = {"prompt": [7] * 14}
        hand_off = pair.finish(pair.post(pair.prefill, body | {"max_tokens": 9}, TO_PREFILL)).hand_off
        hand_off.pop("remote_num_tokens", None)  # Up to 0.20 there is none.
        assert pair.finish(pair.post(pair.decode, body, hand_off)).outcome == "right"
        assert pair.taken_blocks() == (0, 0)
