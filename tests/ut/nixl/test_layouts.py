"""Servers whose caches differ: each request is served rightly, or its KV is not loaded."""

from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

import torch

from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl import ranks
from kv_patches.verify.harness.nixl.fleet import REMOTE_DECODE, SETUP
from tests.ut.nixl.steps import as_from_stock, assert_load_failed, assert_loaded, prefilled, stock, warm
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("worker.nixl-parameters")
LARGER = replace(SETUP, block_size=2 * SETUP.block_size)


def backend(**members):
    members = {name: staticmethod(function) for name, function in members.items()}
    return mock.patch.multiple(ranks._HeadsBackend, create=True, **members)


def kernel_of(size):
    return backend(get_supported_kernel_block_sizes=lambda *args: [size])


@pytest.fixture
def packing():
    with backend(get_name=lambda: "CPU_ATTN"):
        yield


def test_equal_blocks_are_loaded_on_a_backend_that_packs_them(fleet, packing):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer", replace(SETUP, tp=2))
    for name, told in ("a", dict), ("d", as_from_stock):
        work, hand_off = prefilled(fleet, prefill, name)
        assert_loaded(fleet.ask(decode, work, told(hand_off)))


@pytest.mark.skipif(
    before("0.20"), reason="the scheduler is not told the backend, so the worker fails the load"
)
@pytest.mark.parametrize(("told", "length"), [(dict, 19), (dict, 3), (as_from_stock, 19)])
def test_smaller_blocks_that_a_backend_has_packed_are_computed_again(fleet, packing, told, length):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer", LARGER)
    work, hand_off = prefilled(fleet, prefill, "a", length)
    client = fleet.ask(decode, work, told(hand_off))
    assert client.is_right and client.started_at == 0
    fleet.check_drained()


def test_a_load_fails_where_only_the_handshake_shows_packed_blocks_of_another_size(fleet, packing):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer", LARGER)
    work, hand_off = prefilled(fleet, prefill, "a", 3)
    assert_load_failed(fleet.ask(decode, work, as_from_stock(hand_off)))


@pytest.mark.skipif(not ranks.KEYS_APART, reason="this release can rearrange the cache")
def test_smaller_blocks_that_the_worker_cannot_join_do_not_kill_it(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer", LARGER)
    assert_load_failed(fleet.through(prefill, decode, job("a", 19, 4)))


@pytest.mark.skipif(ranks.KEYS_APART or not before("0.29"), reason="the backend does not choose this order")
def test_smaller_blocks_with_their_tokens_outermost_are_loaded(fleet):
    with backend(get_kv_cache_stride_order=lambda *args, **kwargs: (0, 2, 1, 3)):
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer", LARGER)
    assert_loaded(fleet.through(prefill, decode, job("a", 19, 4)))


@pytest.mark.parametrize(("prefill_drafts", "decode_drafts"), [(2, 2), (2, 0), (0, 2)])
@pytest.mark.parametrize("stock_side", [None, "prefill"])
def test_blocks_for_draft_tokens_do_not_shift_the_pairs(fleet, prefill_drafts, decode_drafts, stock_side):
    if prefill_drafts != decode_drafts and not before("0.27"):
        pytest.skip("this release's handshake refuses unlike speculative configs")
    # Before 0.23 only a prompt's later chunks get blocks for draft tokens.
    setup = replace(SETUP, pool=64, token_budget=8)
    with stock(stock_side == "prefill"):
        prefill = fleet.start("kv_producer", replace(setup, draft_tokens=prefill_drafts))
    decode = fleet.start("kv_consumer", replace(setup, draft_tokens=decode_drafts))
    for name, (length, hit) in zip("adg", [(15, 0), (20, 12), (14, 0)], strict=True):
        warm(fleet, decode, work := job(name, length, 4), hit)
        client = fleet.through(prefill, decode, work)
        assert client.is_right
        # To a server without drafts, a stock server's extra block may be a longer prompt's.
        if decode_drafts or not stock_side:
            assert_loaded(client)
    fleet.check_drained()


def test_a_stock_decode_server_gets_no_block_for_draft_tokens(fleet):
    setup = replace(SETUP, pool=64, token_budget=8, draft_tokens=2, windows=(None, 8))
    prefill = fleet.start("kv_producer", setup)
    with stock(True):
        decode = fleet.start("kv_consumer", setup)
    assert_loaded(fleet.through(prefill, decode, job("a", 19, 4)))


@pytest.mark.skipif(ranks.KEYS_APART, reason="the worker cannot rearrange this release's cache")
@pytest.mark.parametrize(("theirs", "ours"), [(4, 8), (8, 4), (16, 8)])
def test_unequal_blocks_that_one_kernel_splits_get_their_own_tokens(fleet, theirs, ours):
    with kernel_of(4):
        prefill = fleet.start("kv_producer", replace(SETUP, block_size=theirs))
        decode = fleet.start("kv_consumer", replace(SETUP, block_size=ours))
    for name, (length, hit) in zip("adg", [(3, 0), (19, 8), (21, 16)], strict=True):
        warm(fleet, decode, work := job(name, length, 4), hit)
        client = fleet.through(prefill, decode, work)
        assert client.is_right
        # Up to 0.28, fewer blocks than the prompt needs here may be another DCP's, and are not loaded.
        if theirs < ours or length < ours or not before("0.29"):
            assert_loaded(client)
    fleet.check_drained()


@pytest.mark.skipif(not before("0.26"), reason="this release keeps keys and values in one tensor")
def test_smaller_blocks_that_land_in_a_host_buffer_are_joined_by_its_order(fleet):
    """With `enable_permute_local_kv`, the buffer has its heads outermost and the device its tokens."""
    [worker] = fleet.start("kv_consumer", LARGER, enable_permute_local_kv=True).workers
    device = torch.zeros(2, 1, 8, 3, 1)  # Keys and values, blocks, tokens, heads.
    worker.use_host_buffer, worker.kv_cache_layout, worker.device_kv_caches = True, "NHD", {"layer": device}
    worker.initialize_host_xfer_buffer(worker.device_kv_caches)
    right, buffer = torch.arange(48.0).view(device.shape), worker.host_xfer_buffers["layer"]
    buffer.transpose(2, 3).view(-1).copy_(right.view(2, 2, 4, 3).transpose(2, 3).flatten())
    device.copy_(buffer)
    topology = vars(worker).get("transfer_topo") or worker.kv_topo
    with mock.patch.object(type(topology), "split_k_and_v", True):
        worker.post_process_device_kv_on_receive(2, [[0]])
    assert device.equal(right)


@pytest.mark.parametrize("appended", [1, 3])
def test_a_prompt_with_all_the_tokens_of_its_prefill_leg_appended_is_loaded(fleet, appended):
    prefill, decode, work = fleet.start("kv_producer"), fleet.start("kv_consumer"), job("a", 11, 4)
    hand_off = fleet.ask(prefill, work, REMOTE_DECODE, max_tokens=appended).hand_off
    assert_loaded(fleet.ask(decode, replace(work, prompt=(*work.prompt, *work.alone()[:appended])), hand_off))
    fleet.check_drained()


@pytest.mark.skipif(before("0.30") or not before("0.34"), reason="only these releases map regions so")
def test_unequal_blocks_that_the_worker_maps_by_region_are_left_to_it(fleet):
    """It does that for an MLA model whose servers group their layers differently."""
    with kernel_of(4):
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer", LARGER)
    assert_loaded(fleet.through(prefill, decode, job("a", 8, 4)))
    [worker], engine_id = decode.workers, prefill.workers[0].engine_id
    # A tuple differs from the worker's own list, and still names the right groups.
    worker.use_mla, worker.dst_region_group_ids[engine_id] = True, tuple(worker.region_group_ids)
    warm(fleet, decode, work := job("d", 19, 4), 8)
    assert_loaded(fleet.through(prefill, decode, work))
