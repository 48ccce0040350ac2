"""TP ranks that each have their own heads of the KV cache, for NIXL to read and write.

Only the first rank has a forward pass. It writes a slot to every head of every rank, and what it reads is
right only if they all agree.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from vllm import __version_tuple__
from vllm.distributed import parallel_state

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.nixl.network import Host, Network
from kv_patches.verify.harness.server import model, ranks

KV_HEADS = 4
KEYS_APART = __version_tuple__[:2] < (0, 26)


class _HeadsBackend(model._Backend):
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int = 1, *args: Any, **kwargs: Any
    ) -> tuple[int, ...]:
        if KEYS_APART:
            return num_blocks, 2, num_kv_heads, block_size, 1
        return num_blocks, num_kv_heads, block_size, 2


def _by_head(cache: torch.Tensor) -> Any:
    return np.moveaxis(cache.numpy()[..., 0], 1, 3) if KEYS_APART else cache.numpy()


class ShardedAttention(model.Attention):
    impl = model.CacheKernel(_by_head)

    def __init__(self, heads: int, name: str, block_size: int, window: int | None) -> None:
        super().__init__(name, block_size, window)
        self.heads = heads
        self.of_other_ranks: list[torch.Tensor] = []

    def get_attn_backend(self) -> type:
        return _HeadsBackend

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        return engine.attention_layer(self.block_size, self.window, self.heads)

    get_kv_cache_config = get_kv_cache_spec

    @property
    def tensor(self) -> torch.Tensor:
        return self.kv_cache if isinstance(self.kv_cache, torch.Tensor) else self.kv_cache[0]

    @property
    def shards(self) -> list[Any]:
        """Each rank's cache, by block, head and offset."""
        return [_by_head(each) for each in (self.tensor, *self.of_other_ranks)]

    @property
    def cache(self) -> Any:
        return self.shards[0]

    def read(self, table: Sequence[int], positions: range) -> list[list[int]]:
        blocks, offsets = np.divmod(np.array(positions, int), self.block_size)
        heads = np.concatenate([each[np.array(table, int)[blocks], :, offsets] for each in self.shards], 1)
        return np.where((heads == heads[:, :1]).all(1), heads[:, 0], -1).astype(int).tolist()

    def run(self, row: model.BatchRow, hidden: list[list[int]]) -> None:
        self.block_size = self.cache.shape[2]  # A backend's kernel may have split the scheduler's blocks.
        super().run(row, hidden)
        blocks, offsets = np.divmod(np.array(row.slots, int), self.block_size)
        for shard in self.shards:
            shard[blocks, :, offsets] = self.cache[blocks, :1, offsets]


class _OnHost(ranks.Rank):
    network: Network
    host: Host
    tp: ranks.ProcessGroup

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with super().turn(), mock.patch.object(parallel_state, "_TP", self.tp):
            self.network.lead = self.host.clock + self.host.ranks_clock
            yield
            self.network.lead = self.host.clock

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "get_kv_connector_handshake_metadata":
            return super().call(method, *args, **kwargs)
        with self.turn():
            return self.worker.get_kv_connector_handshake_metadata()


class _FirstOnHost(_OnHost, ranks.RunnerRank):
    pass


class _OtherOnHost(_OnHost):
    layers: list[Any]
    place_in_stage = 1

    def _start(self, cache_config: Any) -> None:
        # In one call, so that layers which share their memory still do.
        caches = copy.deepcopy({layer.name: layer.tensor for layer in self.layers})
        for layer in self.layers:
            layer.of_other_ranks.append(caches[layer.name])
        self._runners_half = ranks.runners_half(self.config, cache_config, caches)


def make_ranks(network: Network, host: Host, config: Any, setup: engine.Setup) -> list[ranks.Rank]:
    """One PP stage. Above `KV_HEADS` ranks, heads are replicated."""
    text = engine.changed(config.model_config.model_arch_config, total_num_kv_heads=KV_HEADS)
    config.model_config = engine.changed(config.model_config, model_arch_config=text)
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    stage = ranks.ProcessGroup(0, 1, [])
    layer = functools.partial(ShardedAttention, max(1, KV_HEADS // setup.tp))
    placed: dict[str, Any] = {"network": network, "host": host}
    with (
        mock.patch.object(model, "Attention", layer),
        mock.patch.multiple(_FirstOnHost, create=True, tp=stage, **placed),
    ):
        first = _FirstOnHost(config, stage, setup)
    made = [first, *(_OtherOnHost(first.config, stage, first.worker) for _ in range(1, setup.tp))]
    for index, rank in enumerate(made):
        vars(rank).update(placed, tp=ranks.ProcessGroup(index, setup.tp, []), layers=first.model.stack)
    return list(made)
