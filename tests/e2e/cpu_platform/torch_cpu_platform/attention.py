"""Paged attention. A cache has the shape [blocks, heads, block size, head size]."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def compute_slot_mapping(query_start_loc, positions, block_table, slots, block_size):
    rows = torch.repeat_interleave(query_start_loc.diff().long())
    positions = positions[: len(rows)]
    blocks = block_table[rows, positions // block_size].long()
    slots[: len(rows)] = blocks * block_size + positions % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    block_size = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    starts, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for row, length in enumerate(seq_lens.tolist()):
        start, end = starts[row], starts[row + 1]
        blocks = block_table[row, : -(-length // block_size)].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        causal = torch.arange(length)[None] <= torch.arange(length - (end - start), length)[:, None]
        queries = query[start:end].transpose(0, 1)[None]
        result = scaled_dot_product_attention(queries, keys, values, causal, scale=scale, enable_gqa=True)
        output[start:end] = result[0].transpose(0, 1)
