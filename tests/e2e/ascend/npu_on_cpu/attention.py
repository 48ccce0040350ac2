"""The attention operators, with the arguments and layouts that torch_npu documents.

A layout names a tensor's axes: B is the batch, S a request's tokens, T all tokens, N the heads and D a head.
A paged cache is [blocks, block size, N * D] or [blocks, N, block size, D].
"""

from itertools import accumulate, pairwise

import torch

NO_MASK, CAUSAL = 0, 3


def _arrange(tensor, given, wanted):
    return tensor.permute(*map(given.index, wanted))


def _integers(lengths):
    return [int(length) for length in lengths]


def _cut(tokens, ends):
    return [tokens[start:end] for start, end in pairwise([0, *_integers(ends)])]


def _paged(cache, block_table, lengths, heads):
    """Each request's tokens, as SND."""
    pages = cache.transpose(1, 2) if cache.dim() == 4 else cache.unflatten(2, (heads, -1))
    size = pages.shape[1]
    return [
        pages[block_table[row, : -(-length // size)].long()].flatten(0, 1)[:length]
        for row, length in enumerate(_integers(lengths))
    ]


def _attend(query, key, value, scale, hidden):
    """One request, as SND. With no key to see, the output is 0 and the log of its sum is -inf."""
    key, value = (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query.float().transpose(0, 1) @ key.permute(1, 2, 0) * scale
    if hidden is not None:
        scores.masked_fill_(hidden, -torch.inf)
    log_sum = scores.logsumexp(-1, keepdim=True)
    weights = (scores - log_sum).exp_().masked_fill_(log_sum.isneginf(), 0)
    return (weights @ value.transpose(0, 1)).transpose(0, 1).to(query.dtype), log_sum.transpose(0, 1)


def _hidden(sparse_mode, mask, row, queries, keys):
    if sparse_mode == CAUSAL:
        return torch.arange(keys)[None] > torch.arange(keys - queries, keys)[:, None]
    if sparse_mode != NO_MASK:
        raise NotImplementedError(f"this platform has no sparse_mode {sparse_mode}")
    return None if mask is None else mask[row, ..., :queries, :keys].bool()


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    num_heads,
    num_key_value_heads,
    scale,
    input_layout,
    actual_seq_lengths_kv,
    actual_seq_lengths=None,
    query_rope=None,
    key_rope=None,
    atten_mask=None,
    sparse_mode=NO_MASK,
    block_table=None,
    block_size=0,
    softmax_lse_flag=False,
    antiquant_mode=0,
    antiquant_scale=None,
):
    """With TND, the queries' lengths are cumulative, and so are the keys' unless they are paged."""
    layout, _, output_layout = input_layout.partition("_")
    assert antiquant_scale is None
    assert query.shape[layout.index("N")] == num_heads

    def by_request(keys):
        if block_table is None:
            return _cut(keys, actual_seq_lengths_kv)
        assert keys.shape[-2] == block_size
        return _paged(keys, block_table, actual_seq_lengths_kv[: len(queries)], num_key_value_heads)

    if query_rope is not None:
        query = torch.cat((query, query_rope), -1)
    queries = _cut(query, actual_seq_lengths) if layout == "TND" else _arrange(query, layout, "BSND")
    keys, values = by_request(key), by_request(value)
    if key_rope is not None:
        keys = [torch.cat(parts, -1) for parts in zip(keys, by_request(key_rope), strict=True)]
    outputs, log_sums = zip(
        *(
            _attend(q, k, v, scale, _hidden(sparse_mode, atten_mask, row, len(q), len(k)))
            for row, (q, k, v) in enumerate(zip(queries, keys, values, strict=True))
        ),
        strict=True,
    )
    if layout == "TND":
        output, log_sum = _arrange(torch.cat(outputs), "TND", output_layout or layout), torch.cat(log_sums)
    else:
        output = _arrange(torch.stack(outputs), "BSND", output_layout or layout)
        log_sum = _arrange(torch.stack(log_sums), "BSND", "BNSD")
    return output.contiguous(), log_sum.contiguous() if softmax_lse_flag else None


def npu_fused_infer_attention_score_v2(*tensors, **options):
    first_names = {
        "num_query_heads": "num_heads",
        "softmax_scale": "scale",
        "actual_seq_qlen": "actual_seq_lengths",
        "actual_seq_kvlen": "actual_seq_lengths_kv",
        "return_softmax_lse": "softmax_lse_flag",
    }
    options = {first_names.get(name, name): value for name, value in options.items()}
    return npu_fused_infer_attention_score(*tensors, **options)


def npu_attention_update(log_sums, outputs, update_type):
    """Joins the attention over several parts of the keys."""
    log_sums = torch.stack(list(log_sums))
    joined = (log_sums.softmax(0)[..., None] * torch.stack(list(outputs))).sum(0)
    return joined, log_sums.logsumexp(0) if update_type else None


def npu_ring_mla(*, q_nope, q_rope, k_nope, k_rope, value, seqlen, head_num, output, softmax_lse, **options):
    """Attends to one part of the keys, and joins that to `pre_out`. The sums' logs are laid out as NT."""
    lengths = torch.as_tensor(seqlen)
    query_ends, key_ends = lengths.expand(2, lengths.shape[-1]).cumsum(-1)
    part, log_sum = npu_fused_infer_attention_score(
        q_nope,
        k_nope,
        value,
        query_rope=q_rope,
        key_rope=k_rope,
        num_heads=head_num,
        num_key_value_heads=options["kv_head_num"],
        scale=options["qk_scale"],
        input_layout="TND",
        actual_seq_lengths=query_ends,
        actual_seq_lengths_kv=key_ends,
        sparse_mode={"no_mask": NO_MASK, "mask_type_triu": CAUSAL}[options["mask_type"]],
        softmax_lse_flag=True,
    )
    log_sum = log_sum[..., 0]
    if options["calc_type"] != "calc_type_first_ring":
        part, log_sum = npu_attention_update([options["prev_lse"].T, log_sum], [options["pre_out"], part], 1)
    output[:], softmax_lse[:] = part, log_sum.T


def write_slots(cache, slots, tokens):
    """A negative slot is padding, or another DCP rank's token."""
    slots, size = slots.long(), cache.shape[1]
    kept = slots >= 0
    cache[slots[kept] // size, slots[kept] % size] = tokens[: len(slots)][kept].reshape(-1, *cache.shape[2:])


def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, cache_mode="Norm", scatter_mode=""
):
    assert cache_mode == "Norm"
    if scatter_mode == "NHSD":
        key_cache, value_cache = key_cache.transpose(1, 2), value_cache.transpose(1, 2)
    write_slots(key_cache, slot_mapping, key)
    write_slots(value_cache, slot_mapping, value)


def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_indices)


def npu_gather_pa_kv_cache(key_cache, value_cache, block_table, lengths, *, seq_offset, key, value):
    """Copies each request's tokens, from its offset on, one request after the other."""
    size, lengths = key_cache.shape[1], _integers(lengths)
    for row, (start, end) in enumerate(pairwise(accumulate(lengths, initial=0))):
        positions = torch.arange(end - start) + int(seq_offset[row])
        where = block_table[row, positions // size].long(), positions % size
        key[start:end], value[start:end] = key_cache[where], value_cache[where]


def npu_paged_cache_load(*tensors, seq_starts, key, value):
    npu_gather_pa_kv_cache(*tensors, seq_offset=seq_starts, key=key, value=value)


def transpose_kv_cache_by_block(
    key_caches, value_caches, blocks, block_size, heads, head_size, parts, layers
):
    """Each block holds `parts` ranks' heads one after the other, and gets each token's heads side by side."""
    for cache in (*key_caches[:layers], *value_caches[:layers]):
        pulled = cache[blocks].view(len(blocks), parts, block_size, -1)
        cache[blocks] = pulled.transpose(1, 2).reshape(len(blocks), block_size, heads, head_size)
