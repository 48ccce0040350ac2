"""vLLM's own `MooncakeConnector`, once for each rank of two MLA servers, with real bytes between them.

The ranks talk over their real ZMQ sockets on loopback. The transport, the attention backend and the
bootstrap server, which would listen on every interface, are scripted.
"""

import asyncio
import contextlib
import ctypes
import importlib.util
import sys
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from kv_patches.connectors.mooncake.pairing import Sharding
from kv_patches.verify.harness.engine import Setup, make_config

if importlib.util.find_spec("mooncake") is None:
    sys.modules["mooncake.engine"] = SimpleNamespace(TransferEngine=None)  # type: ignore[assignment]

from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as engine

BLOCK_SIZE = 16
BLOCKS = 12
LAYER = "model.layers.0.attention"


class _Transport:
    def initialize(self, *args: object) -> int:
        return 0

    batch_register_memory = batch_unregister_memory = initialize

    def get_rpc_port(self) -> int:
        return 1

    def batch_transfer_sync_write(self, session: str, local: Any, remote: Any, lengths: Any) -> int:
        for source, destination, length in zip(local, remote, lengths, strict=True):
            ctypes.memmove(int(destination), int(source), int(length))
        return 0


_BACKEND = SimpleNamespace(
    get_name=lambda: "SCRIPTED",
    get_kv_cache_shape=lambda num_blocks, block_size, num_kv_heads, head_size: (
        num_blocks,
        block_size,
        head_size,
    ),
)


def _cache_config() -> Any:
    spec = specs.MLAAttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float32)
    if hasattr(specs, "KVCacheGroup"):
        manager = specs.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        group = specs.KVCacheGroup.from_layers({LAYER: specs.KVCacheLayerConfig(manager, spec)})
    else:
        group = specs.KVCacheGroupSpec([LAYER], spec)
    return specs.KVCacheConfig(num_blocks=BLOCKS, kv_cache_tensors=[], kv_cache_groups=[group])


class VllmRank:
    def __init__(self, role: str, sharding: Sharding, rank: int) -> None:
        self.sharding, self.rank = sharding, rank
        transfer = {"kv_connector": "MooncakeConnector", "kv_role": role, "engine_id": role}
        config = make_config(Setup(block_size=BLOCK_SIZE, tp=sharding.tp, transfer=transfer))
        config.parallel_config.decode_context_parallel_size = sharding.dcp
        config.parallel_config.cp_kv_cache_interleave_size = sharding.interleave
        self.cache = torch.full((BLOCKS, BLOCK_SIZE, 1), -1.0)
        worker_class = engine.MooncakeConnectorWorker
        with contextlib.ExitStack() as stack:
            scripted = mock.patch.dict(
                vars(engine),
                TransferEngine=_Transport,
                current_platform=mock.Mock(),
                get_tensor_model_parallel_rank=lambda: rank,
                get_tensor_model_parallel_world_size=lambda: sharding.tp,
                get_pp_group=lambda: SimpleNamespace(rank_in_group=0),
                get_current_attn_backend=lambda config: _BACKEND,
                get_current_attn_backends=lambda config: [_BACKEND],
                get_kv_cache_layout=lambda: "HND",
                should_launch_bootstrap_server=lambda config: False,
            )
            for patcher in (
                scripted,
                mock.patch.object(torch.accelerator, "current_device_index", lambda: 0),
                mock.patch.object(type(config.model_config), "use_mla", True),
                mock.patch.object(type(config.model_config), "get_total_num_kv_heads", lambda _: 1),
                mock.patch.object(worker_class, "_sync_block_size_with_kernel", lambda _: None, create=True),
                mock.patch.object(worker_class, "_bind_sender_thread_device", lambda _: None, create=True),
                mock.patch.object(worker_class, "register_worker_with_bootstrap", mock.AsyncMock()),
            ):
                stack.enter_context(patcher)
            self.connector = engine.MooncakeConnector(config, KVConnectorRole.WORKER, _cache_config())
            self.worker = self.connector.connector_worker
            self.connector.register_kv_caches({LAYER: self.cache})

    def holding(self, tokens: int) -> Any:
        """The cache of this rank if it held its share of a prompt, in blocks 1, 2, 3..."""
        _, dcp, interleave = self.sharding
        mine = [token for token in range(tokens) if token // interleave % dcp == self.rank % dcp]
        cache = torch.full_like(self.cache, -1.0)
        cache.view(-1)[BLOCK_SIZE : BLOCK_SIZE + len(mine)] = torch.tensor(mine)
        return cache

    def start(self, request_id: str, tokens: int, pull: bool) -> None:
        table: list[Any] = list(range(1, 1 - (-tokens // (BLOCK_SIZE * self.sharding.dcp))))
        grouped = engine.PullReqMeta.__annotations__["local_block_ids"] != list[int]
        params = {"transfer_id": "transfer", "remote_engine_id": "kv_producer", "remote_bootstrap_addr": ""}
        metadata = engine.MooncakeConnectorMetadata()
        metadata.add_new_req(
            request_id, [table] if grouped and table else table, params, load_remote_cache=pull
        )
        self.connector.bind_connector_metadata(metadata)
        self.connector.start_load_kv(None)


@dataclass
class RanksAfterPull:
    """Each is a set of TP ranks."""

    finished: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    wrong: set[int] = field(default_factory=set)
    """Decode ranks that finished with no error and with other tokens' KV."""
    written: set[int] = field(default_factory=set)
    released: set[int] = field(default_factory=set)
    """Of the prefill side."""


class VllmPair:
    def __init__(self, prefill: Sharding, decode: Sharding) -> None:
        self.prefill = [VllmRank("kv_producer", prefill, rank) for rank in range(prefill.tp)]
        self.decode = [VllmRank("kv_consumer", decode, rank) for rank in range(decode.tp)]
        addresses = {
            rank.rank: {0: f"tcp://127.0.0.1:{rank.worker.side_channel_port}"} for rank in self.prefill
        }
        for rank in self.decode:
            rank.worker._remote_agents["kv_producer"] = addresses
            rank.worker._tp_size["kv_producer"] = prefill.tp

    def transfer(self, tokens: int, seconds: float = 10) -> RanksAfterPull:
        for rank in self.prefill:
            rank.cache.copy_(rank.holding(tokens))
            # The scheduler names a request once when it allocates, and again when its KV is ready.
            rank.start("prefill", 0, pull=False)
            rank.start("prefill", tokens, pull=False)
        for rank in self.decode:
            rank.start("decode", tokens, pull=True)

        outcome, deadline = RanksAfterPull(), time.monotonic() + seconds
        ranks = len(self.prefill) + len(self.decode)
        while len(outcome.finished) + len(outcome.released) < ranks and time.monotonic() < deadline:
            time.sleep(0.002)
            outcome.released |= {rank.rank for rank in self.prefill if rank.connector.get_finished(set())[0]}
            outcome.finished |= {rank.rank for rank in self.decode if rank.connector.get_finished(set())[1]}
            outcome.failed |= {
                rank.rank for rank in self.decode if rank.connector.get_block_ids_with_load_errors()
            }
        outcome.written = {rank.rank for rank in self.decode if (rank.cache != -1).any()}
        served = outcome.finished - outcome.failed
        outcome.wrong = {
            each for each in served if not self.decode[each].cache.equal(self.decode[each].holding(tokens))
        }
        return outcome

    def close(self) -> None:
        for rank in (*self.decode, *self.prefill):
            # `shutdown` waits for the sockets that the loop's tasks have open.
            loop = rank.worker.sender_loop if rank in self.prefill else rank.worker.receiver_loop
            asyncio.run_coroutine_threadsafe(_cancel_other_tasks(), loop).result(10)
            with mock.patch.object(engine, "should_launch_bootstrap_server", lambda config: False):
                rank.worker.shutdown()
            # The worker's finalizer would shut it down again.
            rank.worker.shutdown = lambda: None


async def _cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
