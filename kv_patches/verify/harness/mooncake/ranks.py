"""The ranks of a server. Each has a connector, and its share of the KV cache in one of the real layouts.

The first rank of a PP stage has the forward pass. It writes a slot to every layer and head of the stage's
ranks, each in a code of its own, and what it reads is right only if they all agree.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from vllm import __version_tuple__
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as module
from vllm.v1 import kv_cache_interface as caches

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.mooncake.transport import DataPath, MemoryEngine, engine_class
from kv_patches.verify.harness.server import model, ranks
from kv_patches.verify.harness.server.device import do_nothing

LAYERS = 8
TAKES_UNEQUAL_TP = hasattr(module, "_get_tp_ratio")
FLAT_BLOCKS = module.PullReqMeta.__annotations__["local_block_ids"] == list[int]
"""0.18 knows one cache group and one prefill worker for each rank."""
TAKES_PP = hasattr(module, "_align_transfer_regions")
TAKES_KERNEL_BLOCKS = hasattr(module.MooncakeConnectorWorker, "_sync_block_size_with_kernel")
TAKES_STATE = hasattr(module, "MambaSpec")
_KEYS_APART = __version_tuple__[:2] < (0, 26)
_BACKEND_LISTS = 2 if __version_tuple__[:2] < (0, 35) else 3
_STATES_APART = __version_tuple__[:2] < (0, 29)


class CacheShape(NamedTuple):
    heads: int = 2
    """KV heads in the whole model."""
    is_mla: bool = False
    kernel_blocks: int = 1
    """In one of the scheduler's blocks."""
    padding: int = 0
    """Bytes after each page, for each of its heads. The connector's check of lengths then passes."""
    is_state: bool = False
    """To the workers each layer is a Mamba layer. Keys and values stand for its two states."""
    order: str = "HND"
    """Of the heads and the tokens in a page."""


def _backend(shape: CacheShape) -> Any:
    def cache_shape(num_blocks: int, block_size: int, num_kv_heads: int, head_size: int) -> tuple[int, ...]:
        if shape.is_mla:
            return num_blocks, block_size, head_size
        if _KEYS_APART:
            return num_blocks, 2, block_size, num_kv_heads, head_size
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    return SimpleNamespace(get_name=lambda: "SCRIPTED", get_kv_cache_shape=cache_shape)


def _cache_config(setup: engine.Setup, shape: CacheShape, names: list[str], heads: int) -> Any:
    layer = engine.attention_layer(setup.block_size, None, heads)
    is_spec = hasattr(caches, "FullAttentionSpec")
    spec = layer if is_spec else layer.spec
    if shape.is_mla:
        spec = caches.MLAAttentionSpec(
            block_size=setup.block_size, num_kv_heads=1, head_size=2, dtype=spec.dtype
        )
    if shape.is_state:
        shapes = ((heads, setup.block_size),) * 2
        spec = caches.MambaSpec(block_size=setup.block_size, shapes=shapes, dtypes=(spec.dtype,) * 2)
    if shape.padding:
        spec = dataclasses.replace(spec, page_size_padded=spec.page_size_bytes + heads * shape.padding)
    if is_spec:
        group = caches.KVCacheGroupSpec(names, spec)
    else:
        group = caches.KVCacheGroup.from_layers(dict.fromkeys(names, dataclasses.replace(layer, spec=spec)))
    return caches.KVCacheConfig(num_blocks=setup.pool + 1, kv_cache_tensors=[], kv_cache_groups=[group])


def _in_order(pages: Any, shape: CacheShape) -> Any:
    """A view of the same shape, which ends in heads, tokens and content, over memory in the shape's order."""
    *outer, heads, tokens, content = pages.shape
    return pages if shape.order == "HND" else pages.view(*outer, tokens, heads, content).transpose(-2, -3)


def mooncake_in(connector: Any) -> Any:
    children = vars(connector).get("_connectors", [connector])
    return next(each for each in children if isinstance(each, module.MooncakeConnector))


class MooncakeRank:
    def __init__(
        self, setup: engine.Setup, shape: CacheShape, tp: int, pp: int, port: int, transport: DataPath
    ) -> None:
        count = max(1, shape.heads // setup.tp)
        self._heads = np.arange(count) + tp * shape.heads // setup.tp
        self._layers = range(-(-LAYERS * pp // setup.pp), -(-LAYERS * (pp + 1) // setup.pp))
        names = [f"model.layers.{layer}.attention" for layer in self._layers]
        rows, row_size = (setup.pool + 1) * shape.kernel_blocks, setup.block_size // shape.kernel_blocks
        self._row_size, self.tp_group = row_size, ranks.ProcessGroup(tp, setup.tp, [])
        self._views: list[Any] = []
        """Each layer's cache, by kernel block, head, offset, and key or value."""
        tensors = {name: self._make_cache(shape, rows, count, row_size) for name in names}

        config, backend = engine.make_config(setup), _backend(shape)
        kernels = (model.CacheKernel(lambda _, view=view: view) for view in self._views)  # type: ignore[misc]
        layers = (SimpleNamespace(impl=each, head_size=1, head_size_v=1) for each in kernels)
        context = dict(zip(names, layers, strict=True))
        config.compilation_config = engine.changed(config.compilation_config, static_forward_context=context)
        described = engine.changed(config.model_config.model_arch_config, total_num_kv_heads=shape.heads)
        config.model_config = engine.changed(config.model_config, model_arch_config=described)
        config.cache_config.kv_cache_layout = shape.order
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
        scripted = {
            **engine_class(lambda: MemoryEngine(transport)),
            "current_platform": mock.NonCallableMock(),
            "get_tensor_model_parallel_rank": lambda: tp,
            "get_tensor_model_parallel_world_size": lambda: setup.tp,
            "get_pp_group": lambda: SimpleNamespace(rank_in_group=pp),
            "get_current_attn_backend": lambda config: backend,
            "get_current_attn_backends": lambda config: [backend],
            "get_current_attn_backends_and_specs": lambda *args: ([backend], [], [])[:_BACKEND_LISTS],
            "check_compressed_kernel_split": lambda *args: None,
            "select_common_block_size": lambda *args: row_size,
            "get_kv_cache_layout": lambda: shape.order,
            "get_mooncake_bootstrap_addr": lambda config: ("127.0.0.1", port),
        }
        with (
            set_current_vllm_config(config),
            mock.patch.dict(vars(module), scripted),
            mock.patch.object(type(config.model_config), "use_mla", shape.is_mla),
        ):
            cache_config = _cache_config(setup, shape, names, count)
            self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
            self.worker = mooncake_in(self.connector).connector_worker
            self.worker.shutdown = lambda: None  # It has no thread to end.
            self.connector.register_kv_caches(tensors)
        self.connector.register_kv_caches = do_nothing  # The runner would offer its own.

    def _make_cache(self, shape: CacheShape, rows: int, heads: int, row_size: int) -> Any:
        page = 2 * heads * row_size
        pages = torch.zeros(rows, page + heads * shape.padding // 4)[:, :page]
        if shape.is_state or (_KEYS_APART and not shape.is_mla):
            tensor = _in_order(pages.view(rows, 2, heads, row_size, 1), shape)
            self._views.append(np.moveaxis(tensor.numpy()[..., 0], 1, 3))
            if shape.is_state:
                return tensor.unbind(1) if _STATES_APART else tensor.view(rows, 1, 1, -1)
            return tensor.transpose(2, 3)
        tensor = _in_order(pages.view(rows, heads, row_size, 2), shape)
        self._views.append(tensor.numpy())
        return tensor[:, 0] if shape.is_mla else tensor

    def write(self, slots: Any, states: Any) -> None:
        """`states` has a pair for each slot."""
        rows, offsets = np.divmod(slots, self._row_size)
        for layer, view in zip(self._layers, self._views, strict=True):
            view[rows, :, offsets] = states[:, None] + self._code(layer)

    def read(self, slots: Any) -> Any:
        """For each slot, the pair that each head of each layer has."""
        rows, offsets = np.divmod(slots, self._row_size)
        layers = zip(self._layers, self._views, strict=True)
        return np.concatenate([view[rows, :, offsets] - self._code(layer) for layer, view in layers], 1)

    def _code(self, layer: int) -> Any:
        return (layer * 32 + self._heads[:, None]) * 2 + np.arange(2) + 1


class _StageAttention(model.Attention):
    shares: Sequence[MooncakeRank]

    def read(self, table: Sequence[int], positions: range) -> list[list[int]]:
        blocks, offsets = np.divmod(np.array(positions, int), self.block_size)
        slots = np.array(table, int)[blocks] * self.block_size + offsets
        heads = np.concatenate([share.read(slots) for share in self.shares], 1)
        return np.where((heads == heads[:, :1]).all(1), heads[:, 0], -1).astype(int).tolist()

    def run(self, row: model.BatchRow, hidden: list[list[int]]) -> None:
        super().run(row, hidden)
        slots = np.array(row.slots, int)
        for share in self.shares:
            share.write(slots, self.cache[slots // self.block_size, 0, slots % self.block_size])


class _WithShare(ranks.Rank):
    share: MooncakeRank
    place_in_stage = 1

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with super().turn():
            if hasattr(self, "share"):  # A rank gets it once it has been built.
                parallel_state._TP = self.share.tp_group
            yield

    def initialize_from_config(self, cache_config: Any) -> None:
        self.connector = kv_transfer_state._KV_CONNECTOR_AGENT = self.share.connector
        self._start(cache_config)


class _RunnerWithShare(_WithShare, ranks.RunnerRank):
    place_in_stage = 0


def make_ranks(shares: Sequence[MooncakeRank], config: Any, setup: engine.Setup) -> list[ranks.Rank]:
    """`shares` are in the order of the ranks: by PP stage, and then by TP rank."""
    with (
        mock.patch.object(model, "Attention", _StageAttention),
        mock.patch.multiple(ranks, Rank=_WithShare, RunnerRank=_RunnerWithShare),
    ):
        made: list[Any] = ranks.make_ranks(config, setup)
    for index, (rank, share) in enumerate(zip(made, shares, strict=True)):
        rank.share = share
        if isinstance(rank, _RunnerWithShare):
            layer: Any = rank.model.stack[0]
            layer.shares = shares[index : index + setup.tp]
    return made
