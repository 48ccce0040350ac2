"""The sum and the page layouts. These need only torch, and take `--device`."""

import importlib
import itertools
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from kv_patches.transfer.checksum import pages, sums
from kv_patches.transfer.checksum.pages import Share
from kv_patches.transfer.checksum.sums import HEADS_PER_LAYER, BlockRun, Stack

MODULE, KERNELS = "tests.ut.checksum.test_sums", "vllm.distributed.kv_transfer.kv_checksum.kernels"
WHOLE = Share(0, 1, 1)
BLOCKS = 12
DTYPES = [torch.bfloat16, torch.float32, torch.float8_e4m3fn]


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


def noise(shape, dtype, seed):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)).view(
        dtype
    )


def by_definition(rows, layer, span):
    """`rows` is by token and head. The formula in Python's own integers, for each block."""
    totals = [0] * -(-len(rows) // span)
    for token, heads in enumerate(rows.view(torch.uint8).numpy().view("<u8").tolist()):
        for head, pieces in enumerate(heads):
            for index, piece in enumerate(pieces):
                weight = (2 * (token * len(pieces) + index) + 1) * (2 * (layer * 65536 + head) + 1)
                totals[token // span] += piece * weight
    return [each % 2**64 for each in totals]


def summed(caches, ids, span, tokens, share=WHOLE, first_head=0):
    """`caches` has each layer's cache, from layer 0 on."""
    alike = {}
    for layer, cache in enumerate(caches):
        for part in pages.attention_parts(cache, BLOCKS, span, share):
            alike.setdefault(part.form, []).append(
                part._replace(first_head=layer * HEADS_PER_LAYER + first_head)
            )
    [values] = sums.start(list(map(Stack, alike.values())), [BlockRun(ids, 0, span, tokens)])()
    return np.frombuffer(values, "<u8")


# How the backends of the releases shape a layer's cache, from one that is by block, token and head.
LAYOUTS = {
    "heads first": lambda cache: cache.transpose(1, 2).contiguous(),
    "heads first in shape only": lambda cache: cache.transpose(1, 2),
    "keys, then values": lambda cache: torch.stack(cache.chunk(2, -1)),
    "keys and values in each block": lambda cache: torch.stack(cache.chunk(2, -1), 1),
    "a tuple": lambda cache: tuple(each.contiguous() for each in cache.chunk(2, -1)),
    "two kernel blocks": lambda cache: cache.unflatten(1, (2, -1)).flatten(0, 1).transpose(1, 2),
    "across layers": lambda cache: torch.stack([cache, cache], 1)[:, 1].transpose(1, 2),
}


def paged(rows, ids, size, layout, device, seed, share=WHOLE):
    """A cache of noise, with this rank's tokens of `rows` in the blocks `ids`."""
    cache = noise((BLOCKS, size, *rows.shape[1:]), rows.dtype, seed).view(torch.uint8)
    own = [at for at in range(len(rows)) if at // share.interleave % share.size == share.rank]
    for slot, token in enumerate(own):
        cache[ids[slot // size], slot % size] = rows[token].view(torch.uint8)
    laid_out = LAYOUTS[layout](cache.to(device))
    return (
        tuple(each.view(rows.dtype) for each in laid_out)
        if layout == "a tuple"
        else laid_out.view(rows.dtype)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_sum_of_the_definition(device, layout, dtype, monkeypatch):
    monkeypatch.setattr(sums, "_SLICE_BYTES", dict.fromkeys(sums._SLICE_BYTES, 3000))
    ids, layers = [7, 2, 9, 4, 1], [noise((37, 3, 16), dtype, seed) for seed in range(3)]
    caches = [paged(rows, ids, 8, layout, device, 9 + at) for at, rows in enumerate(layers)]
    expected = np.array([by_definition(rows, at, 8) for at, rows in enumerate(layers)], "<u8").sum(0)
    assert summed(caches, ids, 8, 37).tolist() == expected.tolist()


@pytest.mark.parametrize(("tp", "dcp", "interleave"), [(2, 1, 1), (1, 2, 1), (2, 2, 4), (4, 3, 2)])
def test_the_sums_of_all_ranks_add_up_to_that_of_one(device, tp, dcp, interleave):
    rows, ids, total = noise((41, 4, 8), torch.bfloat16, 0), [3, 8, 1, 6, 2, 10], 0
    ids = ids[: -(-41 // (8 * dcp))]
    for tp_rank, dcp_rank in itertools.product(range(tp), range(dcp)):
        share, heads = Share(dcp_rank, dcp, interleave), rows.chunk(tp, 1)[tp_rank]
        cache = paged(heads, ids, 8, "a tuple", device, tp_rank, share)
        total = total + summed([cache], ids, 8 * dcp, 41, share, tp_rank * 4 // tp)
    assert total.tolist() == by_definition(rows, 0, 8 * dcp)


def test_several_requests_are_summed_together_as_each_is_alone(device):
    cache = noise((BLOCKS, 2, 8, 16), torch.bfloat16, 0).to(device)
    stack = Stack(pages.attention_parts(cache, BLOCKS, 8, WHOLE))
    runs = [
        BlockRun([4, 2], 0, 8, 11),
        BlockRun([7], 16, 8, 24),
        BlockRun([1, 9, 3], 8, 8, 30),
        BlockRun([5], 0, 8, 1),
    ]
    assert sums.start([stack], runs)() == [sums.start([stack], [run])()[0] for run in runs]


def test_any_one_bit_changes_the_sum_of_its_block_alone(device):
    rows, chance = noise((20, 2, 8), torch.bfloat16, 0), random.Random(0)
    right = summed([paged(rows, [1, 2, 3], 8, "heads first", device, 0)], [1, 2, 3], 8, 20)
    for _ in range(50):
        damaged, token = rows.clone(), chance.randrange(20)
        damaged.view(torch.uint8)[token, chance.randrange(2), chance.randrange(16)] ^= 1 << chance.randrange(
            8
        )
        found = summed([paged(damaged, [5, 4, 9], 8, "heads first", device, 1)], [5, 4, 9], 8, 20)
        assert np.flatnonzero(found != right).tolist() == [token // 8]


def transposing(cache):
    """As the CPU backend stores rows: a page has its keys by dimension and token, and then its values."""

    def write(rows, block=0):
        keys, values = rows.to(cache.dtype).view(sums._INTEGERS[cache.element_size()]).chunk(2, -1)
        page = torch.cat([keys.permute(1, 2, 0).flatten(1), values.transpose(0, 1).flatten(1)], 1)
        cache.view(page.dtype)[block] = page.view(cache.shape[1:])

    return write


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_page_whose_shape_is_false_is_summed_by_where_the_backend_writes(device, dtype):
    cache, rows = noise((BLOCKS, 3, 8, 16), dtype, 0).to(device), noise((8, 3, 16), dtype, 1)
    transposing(cache)(rows.to(device), 5)
    before = cache.view(torch.uint8).clone()
    [part] = pages.attention_parts(cache, BLOCKS, 8, WHOLE)
    [order] = pages.true_orders([part], transposing(cache))
    [found] = sums.start([Stack([part._replace(order=order)])], [BlockRun([5], 0, 8, 6)])()
    assert (
        np.frombuffer(found, "<u8").tolist()
        == by_definition(rows[:6], 0, 8)
        != summed([cache], [5], 8, 6).tolist()
    )
    assert torch.equal(cache.view(torch.uint8), before)


def test_a_page_whose_shape_is_true_needs_no_order_and_one_with_scales_cannot_be_asked(device):
    cache = torch.ones(BLOCKS, 3, 8, 16, device=device)
    parts = pages.attention_parts(cache, BLOCKS, 8, WHOLE)

    def with_a_scale(rows):
        cache[0] = rows.transpose(0, 1)
        cache[0, :, :, -1] = 1

    assert pages.true_orders(parts, lambda rows: cache[0].copy_(rows.transpose(0, 1))) == [None]
    assert pages.true_orders(parts, with_a_scale) is None


def test_a_cache_without_a_row_for_each_token_is_refused(device):
    with pytest.raises(pages.UnknownPages, match="does not have 12 blocks of 8 tokens"):
        pages.attention_parts(torch.ones(BLOCKS, 1, 2, 16, device=device), BLOCKS, 8, WHOLE)


def test_states_and_rows_of_any_size_are_summed_whatever_their_padding(device):
    def of(padding, flipped=None):
        raw = torch.zeros(BLOCKS, 30 + padding, dtype=torch.bfloat16, device=device)
        raw[3, :30] = torch.arange(30)
        if flipped is not None:
            raw[3, flipped] += 1
        states = raw[:, :9].view(BLOCKS, 3, 3).transpose(1, 2), raw[:, 9:30]
        return sums.start(
            [Stack([each]) for each in pages.state_parts(states, BLOCKS)], [BlockRun([3], 0, 5, 5)]
        )()[0]

    assert of(2) == of(3) == of(3, flipped=31)
    assert len({of(2), *(of(2, flipped) for flipped in range(30))}) == 31


def test_the_self_test_tells_a_device_that_wraps_around_from_one_that_does_not(device, monkeypatch):
    assert sums.wraps_around(device)
    monkeypatch.setattr(
        torch.Tensor, "mul_", lambda tensor, other: tensor.copy_((tensor.double() * other).long())
    )
    assert not sums.wraps_around(device)


def compare_with_vllms_kernel(seed):
    kernels = importlib.import_module(KERNELS)
    assert type(kernels._layers_checksum_kernel).__name__ == "InterpretedFunction"
    chance = random.Random(seed)
    size, heads, dcp = chance.choice([4, 8]), chance.randint(1, 3), chance.choice([1, 2, 4])
    share = Share(chance.randrange(dcp), dcp, chance.choice([1, 2, 4]))
    caches = [noise((BLOCKS, heads, size, 16), DTYPES[seed % 3], seed + layer) for layer in range(2)]
    ids, span = chance.sample(range(BLOCKS), 3), size * dcp
    tokens, theirs = chance.randint(2 * span + 1, 3 * span), torch.zeros(3, 1, dtype=torch.int64)
    starts = torch.arange(3) * span
    for layer, cache in enumerate(caches):
        table = torch.tensor([[0, layer * 65536 + 5, 0]])
        rows = torch.tensor(ids), starts, (tokens - starts).clamp(max=span)
        pieces = cache.view(torch.int64).unsqueeze(1)
        kernels.layers_checksum(pieces, table, *rows, theirs, False, kernels.DCPLayout(*share))
    assert summed(caches, ids, span, tokens, share, 5).tobytes() == theirs.numpy().tobytes()


def test_the_sums_are_those_of_vllms_own_kernel_under_tritons_interpreter():
    """In a process of its own, since the harness has put its faster model of Triton into this one."""
    pytest.importorskip(KERNELS)
    script = f"from {MODULE} import compare_with_vllms_kernel as each; list(map(each, range(12)))"
    interpreted = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], env=os.environ | interpreted, check=True)
