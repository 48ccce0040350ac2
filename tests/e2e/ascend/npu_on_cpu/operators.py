"""The operators of a dense model, with GQA or MLA, and where vllm-ascend finds each of them."""

import torch
from torch.nn.functional import rms_norm, silu

from tests.e2e.ascend.npu_on_cpu import attention


def npu_rms_norm(x, weight, epsilon):
    return rms_norm(x, x.shape[-1:], weight, epsilon), None


def npu_add_rms_norm(x, residual, weight, epsilon):
    total = x + residual
    return *npu_rms_norm(total, weight, epsilon), total


def npu_add_rms_norm_bias(x, residual, weight, bias, epsilon):
    assert bias is None
    return npu_add_rms_norm(x, residual, weight, epsilon)


def npu_swiglu(x):
    gate, up = x.chunk(2, -1)
    return silu(gate) * up


def _rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def npu_mrope(positions, query, key, table, head_size, *, mrope_section, rotary_mode, cache_mode="default"):
    assert (any(mrope_section), rotary_mode, cache_mode) == (False, "half", "default")
    cos, sin = (half.repeat(1, 1, 2) for half in table[positions, None].chunk(2, -1))
    return [_rotate(x.unflatten(1, (-1, head_size)), cos, sin).flatten(1) for x in (query, key)]


def _npu_rotary_embedding(positions, query, key, head_size, table, is_neox_style):
    mode = "half" if is_neox_style else "interleave"
    query[:], key[:] = npu_mrope(positions, query, key, table, head_size, mrope_section=[], rotary_mode=mode)


def npu_interleave_rope(x, cos, sin):
    return _rotate(torch.cat((x[..., 0::2], x[..., 1::2]), -1), cos, sin)


def npu_kv_rmsnorm_rope_cache(
    kv, weight, cos, sin, slots, rope_cache, latent_cache, *, epsilon, cache_mode, **options
):
    assert cache_mode == "PA"
    assert options.get("c_kv_scale") is None
    latent, _ = npu_rms_norm(kv[..., : len(weight)], weight, epsilon)
    rope = npu_interleave_rope(kv[..., len(weight) :], cos, sin)
    attention.write_slots(rope_cache, slots, rope)
    attention.write_slots(latent_cache, slots, latent)
    return rope_cache, latent_cache, *((rope, latent) if options.get("is_output_kv") else (None, None))


def npu_transpose_batchmatmul(x, weight, *, perm_y, perm_x1=(0, 1, 2)):
    return (x.permute(perm_x1) @ weight).permute(perm_y).contiguous()


def npu_format_cast(tensor, *_, **__):
    return tensor


def npu_top_k_top_p(logits, k=None, p=None):
    ranked, order = logits.sort(-1, descending=True)
    if k is not None:
        ranked = ranked.masked_fill(ranked < ranked.gather(-1, k[:, None].long() - 1), -torch.inf)
    if p is not None:
        shares = ranked.softmax(-1)
        ranked = ranked.masked_fill(shares.cumsum(-1) - shares >= p[:, None], -torch.inf)
    return logits.scatter(-1, order, ranked)


def _npu_matmul_add_fp32(x, weight, total):
    total += x.float().T @ weight.float()


def _by_name(*operators):
    return {operator.__name__: operator for operator in operators}


OF_TORCH_NPU = _by_name(
    attention._npu_reshape_and_cache,
    attention.npu_attention_update,
    attention.npu_fused_infer_attention_score,
    attention.npu_fused_infer_attention_score_v2,
    attention.npu_gather_pa_kv_cache,
    attention.npu_scatter_pa_kv_cache,
    _npu_matmul_add_fp32,
    _npu_rotary_embedding,
    npu_add_rms_norm,
    npu_format_cast,
    npu_interleave_rope,
    npu_kv_rmsnorm_rope_cache,
    npu_mrope,
    npu_rms_norm,
    npu_swiglu,
    npu_top_k_top_p,
    npu_transpose_batchmatmul,
)
OF_ATB = _by_name(attention.npu_paged_cache_load, attention.npu_ring_mla)
OF_VLLM_ASCEND = {
    **_by_name(
        attention.npu_scatter_pa_kv_cache, attention.transpose_kv_cache_by_block, npu_add_rms_norm_bias
    ),
    "npu_apply_top_k_top_p": npu_top_k_top_p,
    "get_npu_view_from_cpu_tensor": lambda tensor: tensor,
}
