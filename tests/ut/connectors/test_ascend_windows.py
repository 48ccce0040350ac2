"""A sliding window through vllm-ascend's connectors that pull. Each block is named by its position."""

import dataclasses
import sys
from unittest import mock

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.engine.added_fields import WINDOW_BLOCKS
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.handoff.ascend import AscendScheduling
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.skipif(before("0.23"), reason="this release has one cache group")
V1, HYBRID, PULL = "MooncakeConnectorV1", "MooncakeHybridConnector", "MooncakePullConnector"
CONNECTORS = [V1, HYBRID, *[PULL] * (before("0.35") and not before("0.28"))]
"""From 0.35 the pull connector leaves the last token to the decode server."""
WINDOW, SIZE = 10, 4
SETUP = engine.Setup(async_scheduling=False, windows=(None, WINDOW), prefix_caching=True, pool=512)


def hand_off(prefill, prompt):
    """With the position of the first token in each block of the window's group."""
    params = prefill.hand_off(prompt)
    table = prefill.scheduler.kv_cache_manager.get_block_ids(params["remote_request_id"])[1]
    return params, {block: index * prefill.setup.block_size for index, block in enumerate(table) if block}


def rows_read(decode, load):
    """Pairs of a row here and a row there, by the worker's own mapping. A row has 2 tokens."""
    module = sys.modules[type(decode.half).__module__]
    worker = object.__new__(module.MooncakeConnectorWorker)
    worker.block_size, worker.block_size_scale = SIZE, [[SIZE // 2]]
    described = {"kv_cache_spec_type": "SlidingWindowSpec", "kv_cache_group_id": 1}
    described["kv_cache_spec"] = {"sliding_window": WINDOW}
    return zip(*worker._get_kernel_block_ids([0], load, 1, described), strict=True)


@pytest.mark.parametrize("prefill_size", [SIZE, SIZE // 2])
@pytest.mark.parametrize("hit", [0, 4, 8, 16])
def test_every_position_of_the_last_tokens_window_gets_its_own_kv(hit, prefill_size):
    prefill = AscendScheduling(V1, "kv_producer", dataclasses.replace(SETUP, block_size=prefill_size))
    decode = AscendScheduling(V1, "kv_consumer", SETUP)
    for length in range(hit + 2, hit + 20):
        prompt = [length] * length
        decode.send(prompt[: hit + 1], None)
        params, theirs = hand_off(prefill, prompt)
        computed, load, _ = decode.send(prompt, params)
        assert (computed, load.num_external_tokens) == (0, length - hit)
        ours = {block: index * SIZE for index, block in enumerate(load.local_full_block_ids[1]) if block}
        scale = prefill_size // 2
        copied = {
            ours[here // 2] + here % 2 * 2: theirs[there // scale] + there % scale * 2
            for here, there in rows_read(decode, load)
            if there // scale in theirs
        }
        needed = range(max(hit, length - WINDOW) // 2 * 2, length, 2)
        assert [copied.get(position) for position in needed] == list(needed), length


@pytest.mark.parametrize("name", CONNECTORS)
def test_both_servers_keep_the_block_that_only_the_last_token_reads(name):
    prefill, decode = (AscendScheduling(name, role, SETUP) for role in ("kv_producer", "kv_consumer"))
    prompt = [1] * (WINDOW - 1 + 2 * SIZE)
    params, theirs = hand_off(prefill, prompt)
    computed, load, _ = decode.send(prompt, params)
    assert (computed, len(load.local_block_ids[1])) == (0, 4)
    assert [theirs[block] for block in load.remote_block_ids[1] if block] == [4, 8, 12, 16]


@pytest.mark.parametrize("name", CONNECTORS)
def test_a_stock_hand_off_that_lacks_that_block_is_released_and_any_other_is_loaded(name):
    prefill, decode = (AscendScheduling(name, role, SETUP) for role in ("kv_producer", "kv_consumer"))
    for length in range(WINDOW + SIZE, WINDOW + 2 * SIZE):
        prompt = [length] * length
        with mock.patch("kv_patches.transfer.handoff.window.HAND_OFF", "as on stock"):
            params = prefill.hand_off(prompt)
        computed, load, _ = decode.send(prompt, params)
        is_short = (length - WINDOW + 1) % SIZE == 0
        assert (computed, bool(load and load.num_external_tokens)) == (length * is_short, not is_short)


@pytest.mark.parametrize("name", CONNECTORS)
def test_a_hand_off_is_loaded_after_a_router_has_appended_a_token(name):
    prefill, decode = (AscendScheduling(name, role, SETUP) for role in ("kv_producer", "kv_consumer"))
    for length in range(WINDOW + SIZE, WINDOW + 2 * SIZE):
        prompt = [length] * length
        computed, load, _ = decode.send([*prompt, 9], prefill.hand_off(prompt))
        assert (computed, load.num_external_tokens) == (0, length)


@pytest.mark.skipif(not before("0.35"), reason="this release pairs a window's blocks by position")
def test_a_stock_decode_server_gets_the_list_that_it_expects():
    params, theirs = hand_off(AscendScheduling(V1, "kv_producer", SETUP), [1] * (WINDOW - 1 + 2 * SIZE))
    assert [theirs[block] for block in params["remote_block_ids"][1]] == [8, 12, 16]
    assert [theirs[block] for block in params[WINDOW_BLOCKS][1]] == [4]
