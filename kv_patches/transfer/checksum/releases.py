"""What the checksum reads of the engine, wherever releases and vllm-ascend differ."""

import inspect
from typing import Any, NamedTuple

from kv_patches.engine import addresses, children
from kv_patches.runtime import VLLM, defines, members, release

_CACHES = "vllm.v1.kv_cache_interface"
_STATE = "vllm.distributed.parallel_state"
BY_REQUEST = defines(f"{addresses.REPORT}.failed_recving")
REPLACES_CACHES = defines(f"{addresses.CONNECTOR}.unregister_kv_caches")
PROBED = {
    f"{addresses.GROUP_MANAGER}.manager_config": release(VLLM, ">=0.35"),
    "vllm.config.kv_transfer:KVTransferConfig.enable_kv_checksum": release(VLLM, ">=0.36"),
    f"{_CACHES}:KVCacheGroup.enable_kv_transfer": release(VLLM, ">=0.36"),
    f"{_CACHES}:AttentionSpec.max_tp_shards": release(VLLM, ">=0.36"),
}
"""The names that only some releases have, each with releases that must."""
SEAMS = (
    *(f"{_STATE}:get_{name}_group()" for name in ("tp", "pp", "dcp", "pcp")),
    "vllm.config.parallel:ParallelConfig.cp_kv_cache_interleave_size",
    "vllm.config.compilation:CompilationConfig.static_forward_context",
    *members("vllm.config.model:ModelConfig", "get_total_num_hidden_layers()", "get_total_num_kv_heads()"),
    *members(f"{_CACHES}:KVCacheConfig", "num_blocks", "kv_cache_groups"),
    f"{_CACHES}:KVCacheGroupSpec.kv_cache_spec | {_CACHES}:KVCacheGroup.kv_cache_specs",
    f"{_CACHES}:AttentionSpec.num_kv_heads",
    f"{_CACHES}:MambaSpec",
    "vllm.model_executor.layers.attention.attention:Attention.impl",
    f"{addresses.COORDINATOR}.single_type_managers",
    f"{addresses.GROUP_MANAGER}.get_num_skipped_tokens(num_computed_tokens)",
)


class Place(NamedTuple):
    """Where a rank stands in its server."""

    rank: int
    stage: int
    tp_rank: int
    tp: int
    pcp_rank: int
    dcp_rank: int
    dcp: int
    interleave: int

    def share(self, ways: int) -> Any:
        """Its share of a block that is split so many ways. Before DCP could span PCP, the two multiplied."""
        from kv_patches.transfer.checksum.pages import Share

        rank = self.dcp_rank if ways == self.dcp else self.pcp_rank * self.dcp + self.dcp_rank
        return Share(rank % ways, ways, self.interleave)


def place(config: Any) -> Place:
    from vllm.distributed import parallel_state as state

    tp, pp, dcp, pcp = (
        state.get_tp_group(),
        state.get_pp_group(),
        state.get_dcp_group(),
        state.get_pcp_group(),
    )
    rank = (pp.rank_in_group * pcp.world_size + pcp.rank_in_group) * tp.world_size + tp.rank_in_group
    interleave = config.parallel_config.cp_kv_cache_interleave_size
    in_tp, in_dcp = (tp.rank_in_group, tp.world_size), (dcp.rank_in_group, dcp.world_size)
    return Place(rank, pp.rank_in_group, *in_tp, pcp.rank_in_group, *in_dcp, interleave)


def spec_of(group: Any, name: str) -> Any:
    """From 0.35 a group has a spec for each layer. Before, only a group of unequal layers does."""
    holder = group if hasattr(group, "kv_cache_specs") else group.kv_cache_spec
    return holder.kv_cache_specs[name] if hasattr(holder, "kv_cache_specs") else holder


def is_mamba(spec_or_manager: object) -> bool:
    return children.is_kind(spec_or_manager, "Mamba")


def has_a_block_for_each_run_of_tokens(manager: object) -> bool:
    """HiSparse's blocks on the host are another pool's, and are written after the forward pass."""
    is_on_host = children.is_kind(manager, "HiSparse")
    return children.is_kind(manager, "FullAttention", "SlidingWindow", "ChunkedLocal") and not is_on_host


def is_transferred(group: Any) -> bool:
    return bool(getattr(group, "enable_kv_transfer", True))


def first_needed_token(manager: Any, tokens: int) -> int:
    """Connectors move a window's blocks and the last state, even if the manager keeps more."""
    if not children.is_kind(manager, "SlidingWindow"):
        return int(manager.get_num_skipped_tokens(tokens))
    holder = manager.manager_config.params if hasattr(manager, "manager_config") else manager
    return int(tokens - holder.sliding_window + 1)


def backend_of(module: object) -> type:
    """A cache that is not an attention layer's, such as an indexer's, has none."""
    return type(getattr(module, "impl", None))


def bound_cache(module: Any) -> Any:
    """The cache as the layer has it. 0.18 keeps it in a list, for the one virtual engine."""
    cache = module.kv_cache
    return cache[0] if isinstance(cache, list) and len(cache) == 1 else cache


def head_shards(config: Any, spec: Any) -> int:
    """Into how many shards TP splits a layer's heads. The ranks of a shard are consecutive."""
    tp = config.parallel_config.tensor_parallel_size
    if most := getattr(spec, "max_tp_shards", None):
        return min(tp, most)
    if spec.num_kv_heads > 1:
        return tp
    is_whole = config.model_config.use_mla or any("MLA" in cls.__name__ for cls in type(spec).__mro__)
    return 1 if is_whole else min(tp, config.model_config.get_total_num_kv_heads())


def cache_dtype(config: Any, spec: Any) -> str:
    """FP8 of either kind is stored as bytes, so the tensor's dtype does not tell them apart."""
    named = str(config.cache_config.cache_dtype) if spec.dtype.itemsize == 1 else ""
    return "fp8_e4m3" if named == "fp8" else named


def is_nz(config: Any) -> bool:
    """Whether vllm-ascend's connector rearranges the pages that it loads."""
    extra = config.additional_config
    return isinstance(extra, dict) and bool(extra.get("enable_kv_nz"))


def shares_out_layers(config: Any) -> bool:
    """With vllm-ascend's KVPP, a rank has only a scratch buffer for the layers that another rank owns."""
    extra = config.additional_config
    return isinstance(extra, dict) and bool(extra.get("enable_kvpp"))


def write(module: Any, cache: Any, rows: Any) -> None:
    """Has the layer's backend store `rows`, which are by token and head, from the cache's first slot on."""
    import torch

    update = module.impl.do_kv_cache_update
    # vllm-ascend keeps a layer's cache as a tuple, and its operator takes 32-bit slots.
    width = torch.int64 if isinstance(cache, torch.Tensor) else torch.int32
    slots = torch.arange(len(rows), dtype=width, device=rows.device)
    if "kv_c_normed" in inspect.signature(update).parameters:
        latent, rope = (
            each.contiguous() for each in rows.split([module.kv_lora_rank, module.qk_rope_head_dim], -1)
        )
        update(latent.squeeze(1), rope, cache, slots, module.kv_cache_dtype, module._k_scale)
    else:
        # This raises where a row has more than the keys and values, before any kernel runs.
        keys, values = (each.contiguous() for each in rows.split([module.head_size, module.head_size_v], -1))
        update(module, keys, values, cache, slots)


def has_own_checksum(transfer_config: Any) -> bool:
    return bool(getattr(transfer_config, "enable_kv_checksum", False))


def fails_by_request(report: object) -> bool:
    return hasattr(report, "failed_recving")
