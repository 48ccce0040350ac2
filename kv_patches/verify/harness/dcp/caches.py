"""A four-layer model's caches on CPU tensors, in which every value says what it is the KV of.

Values are placed token by token, as attention would look them up. Nothing here comes from the planner.
"""

import importlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.distributed import parallel_state
from vllm.v1 import kv_cache_interface as specs

from kv_patches.dcp.layout import Layout
from kv_patches.runtime import defines
from kv_patches.runtime.build import Build

_ASCEND_SPECS = "vllm_ascend.core.kv_cache_interface"
SORTS_DCP_RANKS = "sorted(x.tolist())" in inspect.getsource(parallel_state.initialize_model_parallel)
ONE_CACHE_GROUP = not defines(_ASCEND_SPECS).holds(Build.installed())
"""0.18, where DCP shards the indexer as it does attention."""
INDEXER_IS_A_LAYER = defines(f"{_ASCEND_SPECS}:AscendSFAIndexerCacheSpec").holds(Build.installed())
"""Up to 0.23 it is one more tensor of its attention layer."""

LAYERS = 4
STATE_HEADS = 48
EMPTY = -1


@dataclass(frozen=True)
class Model:
    heads: int = 0
    """GQA's KV heads, or 0 for MLA."""
    indexer: bool = False
    state: bool = False
    """Every second layer is a Mamba layer."""
    kernel_size: int = 8
    padded: bool = False
    """The rows of its tensors have gaps between them."""
    spec_fields: dict[str, Any] = field(default_factory=dict)
    """More arguments for the spec of its attention layers."""

    def __str__(self) -> str:
        attention = f"GQA with {self.heads} heads" if self.heads else "MLA"
        return attention + " + indexer" * self.indexer + " + Mamba" * self.state

    def shards(self, side: Layout) -> int:
        return side.dcp if self.spec_fields.get("dcp_sharded", True) else 1

    def hf_config(self) -> Any:
        return SimpleNamespace(
            model_type="scripted",
            num_hidden_layers=LAYERS,
            num_key_value_heads=self.heads or STATE_HEADS,
            head_dim=2,
            kv_lora_rank=2,
            qk_rope_head_dim=1,
            linear_num_key_heads=STATE_HEADS,
            linear_num_value_heads=STATE_HEADS,
            linear_key_head_dim=1,
            linear_value_head_dim=1,
            linear_attn_config={"num_heads": STATE_HEADS, "head_dim": 1},
            **({"index_topk": 8} if self.indexer else {}),
        )


class Caches:
    """The tensors of one rank."""

    def __init__(self, model: Model, side: Layout, rank: int, blocks: int) -> None:
        self.model, self.side, self.blocks = model, side, blocks
        self.pp_rank, rest = divmod(rank, side.tp * side.pcp)
        self.pcp_rank, self.tp_rank = divmod(rest, side.tp)
        self.dcp_rank = (self.tp_rank * side.pcp + self.pcp_rank) % side.dcp
        if SORTS_DCP_RANKS:
            groups = np.arange(side.tp * side.pcp).reshape(side.pcp, side.tp).T.reshape(-1, side.dcp).tolist()
            self.dcp_rank = next(sorted(group).index(rest) for group in groups if rest in group)
        first = self.tp_rank * model.heads // side.tp
        self._heads = np.arange(first, first + max(1, model.heads // side.tp))
        self._layers: dict[str, tuple[str, int]] = {}
        for layer in range(LAYERS * self.pp_rank // side.pp, LAYERS * (self.pp_rank + 1) // side.pp):
            kind = "state" if model.state and layer % 2 else "attention"
            self._layers[f"model.layers.{layer}.{kind}"] = kind, layer
            if model.indexer and kind == "attention":
                self._layers[f"model.layers.{layer}.indexer"] = "indexer", layer
        self.tensors = {name: self._allocate(kind) for name, (kind, _) in self._layers.items()}

    def registered(self) -> dict[str, tuple[Any, ...]]:
        """The tensors by layer, as the release's model runner gives them to the connector."""
        if INDEXER_IS_A_LAYER:
            return self.tensors
        return {
            name: tensors
            + self.tensors.get(name.replace("attention", "indexer"), ()) * name.endswith("attention")
            for name, tensors in self.tensors.items()
            if not name.endswith("indexer")
        }

    def _shapes(self, kind: str) -> list[tuple[int, ...]]:
        rows, kernel = self.blocks * self.side.block_size // self.model.kernel_size, self.model.kernel_size
        heads = STATE_HEADS // self.side.tp
        shapes: dict[str, list[tuple[int, ...]]] = {
            "attention": [
                (rows, kernel, len(self._heads), width) for width in (2, 2 if self.model.heads else 1)
            ],
            "indexer": [(rows * (1 if ONE_CACHE_GROUP else self.side.dcp), kernel, 1, 2)],
            "state": [(self.blocks, 2, 3 * heads), (self.blocks, heads, 2)],
        }
        return shapes[kind]

    def _allocate(self, kind: str) -> tuple[Any, ...]:
        return tuple(
            torch.full((rows, 1 + self.model.padded, *rest), EMPTY, dtype=torch.int32)[:, 0]
            for rows, *rest in self._shapes(kind)
        )

    def holding(self, tokens: range, tables: Sequence[Sequence[int]]) -> dict[str, list[Any]]:
        """What the tensors would be if they held these tokens, the state after them, and nothing else."""
        found: dict[str, list[Any]] = {}
        for name, (kind, layer) in self._layers.items():
            found[name] = arrays = [np.full(shape, EMPTY, np.int32) for shape in self._shapes(kind)]
            for index, array in enumerate(arrays):
                tag = ((layer * 2 + index) * 2 + (kind == "indexer")) << 24
                if kind != "state":
                    self._place(array.reshape(-1, *array.shape[2:]), kind, tag, tokens, tables[0])
                elif tokens:
                    # The whole model's convolution state is Q, K and V in turn, each split over TP.
                    whole = tag + np.arange(2 * 3 * STATE_HEADS).reshape(2, 3, self.side.tp, -1)
                    ssm = tag + np.arange(2 * STATE_HEADS).reshape(self.side.tp, -1, 2)
                    array[tables[1][0]] = (
                        ssm[self.tp_rank] if index else whole[:, :, self.tp_rank].reshape(2, -1)
                    )
        return found

    def _place(self, slots: Any, kind: str, tag: int, tokens: range, table: Sequence[int]) -> None:
        size, dcp = self.side.block_size, self.model.shards(self.side)
        for token in tokens:
            block, offset = divmod(token, size)
            if kind == "indexer" and not ONE_CACHE_GROUP:
                slots[(table[block // dcp] * dcp + block % dcp) * size + offset] = tag + token
            elif block % dcp == self.dcp_rank % dcp:
                slots[table[block // dcp] * size + offset] = tag + (token << 6) + self._heads[:, None]

    def fill(self, tokens: range, tables: Sequence[Sequence[int]]) -> None:
        for name, arrays in self.holding(tokens, tables).items():
            for tensor, array in zip(self.tensors[name], arrays, strict=True):
                tensor.copy_(torch.from_numpy(array))

    def wrong_layers(self, tokens: range, tables: Sequence[Sequence[int]]) -> list[str]:
        """The layers that do not hold exactly this. A hybrid model's last blocks may have any tail."""
        span = self.side.block_size * self.model.shards(self.side)
        tail = range(tokens.stop, -(-tokens.stop // span) * span) if tokens and self.model.state else range(0)
        tails = self.holding(tail, tables)

        def is_right(name: str, index: int, array: Any) -> bool:
            is_tail = (tails[name][index] != EMPTY) & (self._layers[name][0] != "state")
            return ((array == self.tensors[name][index].numpy()) | is_tail).all()

        return [
            name.removeprefix("model.")
            for name, arrays in self.holding(tokens, tables).items()
            if not all(is_right(name, index, array) for index, array in enumerate(arrays))
        ]

    def config(self) -> Any:
        """vllm-ascend's `KVCacheConfig` for these tensors: one group for attention, and one for state."""
        layers = {name: self._spec(self._layers[name][0]) for name in self.registered()}
        state = {name: spec for name, spec in layers.items() if isinstance(spec, specs.MambaSpec)}
        attention = {name: spec for name, spec in layers.items() if name not in state}
        groups = [_group(each) for each in (attention, state) if each]
        return specs.KVCacheConfig(num_blocks=self.blocks, kv_cache_tensors=[], kv_cache_groups=groups)

    def _spec(self, kind: str) -> Any:
        ascend = specs if ONE_CACHE_GROUP else importlib.import_module(_ASCEND_SPECS)
        size = self.side.block_size
        if kind == "state":
            shapes = tuple(shape[1:] for shape in self._shapes(kind))
            return specs.MambaSpec(block_size=size, shapes=shapes, dtypes=(torch.int32,) * 2)
        shape = {"block_size": size, "num_kv_heads": len(self._heads), "head_size": 2, "dtype": torch.int32}
        if kind == "indexer":
            return ascend.AscendSFAIndexerCacheSpec(**shape, sfa_dcp_replicated_indexer_size=self.side.dcp)
        gqa = specs.FullAttentionSpec if hasattr(specs, "FullAttentionSpec") else ascend.FullAttentionSpec
        mla = specs.MLAAttentionSpec if ONE_CACHE_GROUP else ascend.AscendMLAAttentionSpec
        return (gqa if self.model.heads else mla)(**shape, **self.model.spec_fields)


def _group(layers: dict[str, Any]) -> Any:
    first = next(iter(layers.values()))
    if hasattr(specs, "KVCacheGroup"):
        from vllm_ascend.core.kv_cache_compat import legacy_manager_config

        return specs.KVCacheGroup(layers, legacy_manager_config(first), first.block_size, first.dcp_sharded)
    if any(spec != first for spec in layers.values()):
        first = specs.UniformTypeKVCacheSpecs(block_size=first.block_size, kv_cache_specs=layers)
    return specs.KVCacheGroupSpec(list(layers), first)
