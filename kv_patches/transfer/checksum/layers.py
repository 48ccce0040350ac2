"""Turns the layers that one rank has of a cache group into stacks that can be summed."""

import functools
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import torch

from kv_patches.runtime import logger
from kv_patches.transfer.checksum import pages, releases
from kv_patches.transfer.checksum.messages import Holding
from kv_patches.transfer.checksum.sums import HEADS_PER_LAYER, CachePart, Stack


class RankLayers:
    def __init__(self, config: Any, cache_config: Any, caches: Mapping[str, Any]) -> None:
        self.place = releases.place(config)
        self._config, self._cache_config, self._caches = config, cache_config, caches
        self._modules = config.compilation_config.static_forward_context
        self._orders: dict[object, list[torch.Tensor | None] | None] = {}

    def of_group(self, index: int, span: int) -> tuple[int, dict[Holding, list[Stack]]]:
        """The group's kind, and its stacks. Layers' kinds add up, so that PP stages' do too."""
        if releases.shares_out_layers(self._config):
            raise pages.UnknownPages("with enable_kvpp, a rank keeps only some of its layers")
        group = self._cache_config.kv_cache_groups[index]
        total, alike, heads_so_far = 0, dict[tuple[Holding, object], list[CachePart]](), dict[int, int]()
        for name in sorted(filter(self._is_targets, group.layer_names)):
            parts, shards, kind = self._parts(name, releases.spec_of(group, name), span)
            shard = self.place.tp_rank * shards // self.place.tp
            heads = parts[0].pages.shape[2] + parts[-1].first_head
            # A layer's several caches, such as its attention's and its indexer's, count their heads in turn.
            number = _number(name)
            first = heads_so_far.get(number, 0)
            heads_so_far[number] = first + shards * heads
            first += number * HEADS_PER_LAYER + shard * heads
            holding: Holding = (self.place.stage, shards, shard, len(parts[0].tokens), parts[0].tokens[0])
            for part in parts:
                alike.setdefault((holding, part.form), []).append(
                    part._replace(first_head=first + part.first_head)
                )
            facts = (name, shards * heads, parts[0].row_bytes, min(part.piece_bytes for part in parts), *kind)
            total += int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7], "little")
        stacks: dict[Holding, list[Stack]] = {}
        for (holding, _), parts in alike.items():
            stacks.setdefault(holding, []).append(Stack(parts))
        return total, stacks

    def _is_targets(self, name: str) -> bool:
        """Whether the layer is not a drafter's. A drafter writes its KV after the sums have been made."""
        if self._config.speculative_config is None:
            return True
        first = next(iter(self._modules), name)  # The target model is built first.
        is_beside = re.split(r"\d", name)[0] == re.split(r"\d", first)[0]
        return is_beside and _number(name) < self._config.model_config.get_total_num_hidden_layers()

    def _parts(self, name: str, spec: Any, span: int) -> tuple[list[CachePart], int, tuple[object, ...]]:
        """The layer's parts, the shards that TP splits their heads into, and what its pages hold."""
        module, blocks = self._modules.get(name), self._cache_config.num_blocks
        cache = self._caches[name] if name in self._caches else releases.bound_cache(module)
        if releases.is_mamba(spec):
            states = cache if isinstance(cache, list | tuple) else releases.bound_cache(module)
            form = [(tuple(each.shape[1:]), each.stride()[1:], each.dtype) for each in states]
            return pages.state_parts(states, blocks), self.place.tp, (self.place.tp, form)
        parts = pages.attention_parts(cache, blocks, span, self.place.share(span // spec.block_size))
        shards = releases.head_shards(self._config, spec)
        content = (releases.cache_dtype(self._config, spec), *{part.pages.dtype for part in parts[:1]})
        backend = releases.backend_of(module)
        key = (backend, *(part.form for part in parts))
        if key not in self._orders:
            self._orders[key] = self._ask(name, parts, functools.partial(releases.write, module, cache))
        if (orders := self._orders[key]) is None:
            shapes = [(tuple(part.pages.shape[2:]), part.pages.dtype) for part in parts]
            return parts, shards, (*content, backend.__name__, shapes, releases.is_nz(self._config))
        return (
            [part._replace(order=order) for part, order in zip(parts, orders, strict=True)],
            shards,
            content,
        )

    def _ask(self, name: str, parts: list[CachePart], write: Any) -> list[torch.Tensor | None] | None:
        dtype = self._config.model_config.dtype
        try:
            return pages.true_orders(parts, lambda rows: write(rows.to(dtype)))
        except Exception as error:
            logger.debug("kv-patches: the backend of %s does not show where it puts tokens: %r", name, error)
            return None


def _number(name: str) -> int:
    found = re.search(r"\.(\d+)(\.|$)", name)
    return int(found[1]) if found else 0
