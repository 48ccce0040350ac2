"""Describes a connector worker's transfer groups to the planner."""

from typing import Any

from kv_patches.connectors.ascend_mooncake import releases
from kv_patches.connectors.ascend_mooncake.protocols import ConnectorWorker
from kv_patches.dcp.layout import Group, Kind

_KINDS = {
    "AttentionSpec": Kind.ATTENTION,
    "FullAttentionSpec": Kind.ATTENTION,
    "MLAAttentionSpec": Kind.ATTENTION,
    "AscendMLAAttentionSpec": Kind.ATTENTION,
    "LegacyMLAAttentionSpec": Kind.ATTENTION,
    "AscendSFAIndexerCacheSpec": Kind.INDEXER,
    "MambaSpec": Kind.STATE,
}


class UnknownCache(Exception):
    """The planner has no rule for where this cache lives."""


def describe(worker: ConnectorWorker) -> tuple[Group, ...]:
    """The planner's description of each of the connector's transfer groups, in their order."""
    return tuple(_group(worker, *entry) for entry in worker.kv_group2layeridx.values())


def _group(worker: ConnectorWorker, described: dict[str, Any], layers: list[int]) -> Group:
    name, table = described["kv_cache_spec_type"], described.get("kv_cache_group_id")
    if name not in _KINDS or table is None:
        raise UnknownCache(name)
    kind, spec = _KINDS[name], worker._get_layer_spec(described["layer_names"][0])
    if field := releases.unusual_field(spec, is_state=kind is Kind.STATE):
        raise UnknownCache(f"{name} with {field}")
    if kind is Kind.STATE:
        return Group(kind, table=table)

    if manager := releases.unusual_manager(worker.kv_cache_config.kv_cache_groups[table]):
        raise UnknownCache(f"{name} under {manager}")
    if spec.block_size != worker.block_size:
        raise UnknownCache(f"{name} with a block size of its own")

    heads = worker._get_attention_group_num_key_value_heads(described)
    rows, tokens = worker.block_size_scale[layers[0]][0], worker.block_size
    if kind is Kind.INDEXER:
        sharded = worker.dcp_size > 1 and rows * worker.block_shape_per_addr[layers[0]][0][1] == tokens
        if sharded or heads != 1 or not described.get("dcp_sharded", True):
            raise UnknownCache(f"{name} that is not replicated")
        tokens *= worker.dcp_size
    elif not described.get("dcp_sharded", True):
        kind = Kind.UNSHARDED
    if not rows or tokens % rows:
        raise UnknownCache(f"{name} with {rows} rows to a block of {tokens} tokens")
    return Group(kind, heads, tokens // rows, table)


def indexer_tensors(worker: ConnectorWorker) -> list[tuple[int, int]]:
    """Where the indexer is among the attention layers' tensors, as indices of a layer and of its tensor.

    Such a layer has its latent KV and its rotary part first, which the C8 cache packs into one tensor.
    """
    found = []
    for described, layers in worker.kv_group2layeridx.values():
        if _KINDS[described["kv_cache_spec_type"]] is Kind.ATTENTION:
            for name, layer in zip(described["layer_names"], layers, strict=True):
                first = 1 if releases.packs_rotary_part(worker._get_layer_spec(name)) else 2
                found += [(layer, tensor) for tensor in range(first, len(worker.kv_caches[name]))]
    return found


def indexer_in_attention_layers(worker: ConnectorWorker, groups: tuple[Group, ...]) -> tuple[int, Group]:
    """The transfer group whose layers have the indexer, and the indexer as a group of its own."""
    places = indexer_tensors(worker)
    hosts = [
        index
        for index, (_, layers) in worker.kv_group2layeridx.items()
        if any(layer in layers for layer, _ in places)
    ]
    scales = {worker.block_size_scale[layer][tensor] for layer, tensor in places}
    sizes = {worker.block_shape_per_addr[layer][tensor][1] for layer, tensor in places}
    is_whole = (
        len(scales) == len(sizes) == 1 and min(scales) * min(sizes) == worker.block_size * worker.dcp_size
    )
    if len(hosts) != 1 or not is_whole or groups[hosts[0]].heads != 1:
        raise UnknownCache("this model's indexer")
    return hosts[0], Group(Kind.INDEXER, 1, min(sizes), groups[hosts[0]].table)
