"""vllm-ascend's real Mooncake connector, once for a server's scheduler and once for each of its ranks.

The ranks share a process, and talk over their real ZMQ sockets on loopback. The process groups,
the vLLM config and the two kernels that reorder heads are scripted.
"""

import contextlib
import importlib.util
import sys
import threading
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import msgspec
import torch_npu
import zmq
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kv_patches.connectors.ascend_mooncake import hold_answers
from kv_patches.dcp.layout import Layout
from kv_patches.verify.harness.dcp.caches import LAYERS, ONE_CACHE_GROUP, Caches, Model
from kv_patches.verify.harness.dcp.copy_engine import CopyEngine
from kv_patches.verify.harness.host import free_ports

if importlib.util.find_spec("mooncake") is None:
    sys.modules["mooncake.engine"] = SimpleNamespace(TransferEngine=CopyEngine)  # type: ignore[assignment]

from vllm_ascend.distributed.kv_transfer.kv_p2p import mooncake_connector as engine

DCP_SPANS_PCP = hasattr(engine.MooncakeConnectorWorker, "_get_selected_pcp_rank")


@contextlib.contextmanager
def scripted_host(transport: CopyEngine) -> Iterator[None]:
    settings = SimpleNamespace(enable_kv_nz=False, enable_transpose_kv_cache_by_block=False)
    # A rank sleeps for 3 s if its thread is not ready at once.
    clock = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: time.sleep(0.0005)})
    with (
        mock.patch.multiple(
            engine,
            init_ascend_config=lambda config: settings,
            get_ascend_config=lambda: settings,
            enable_custom_op=lambda: False,
            global_te=transport.as_global_engine(),
            time=clock,
        ),
        mock.patch.object(hold_answers, "time", clock),
        mock.patch.multiple(torch_npu, npu_gather_pa_kv_cache=_gather, npu_scatter_pa_kv_cache=_scatter),
        # The names of those two up to 0.24.
        mock.patch.object(torch_npu.atb, "npu_paged_cache_load", _gather),
        mock.patch.object(torch_npu, "_npu_reshape_and_cache", _reshape_and_cache),
        mock.patch.dict(vars(engine), is_vl_model=lambda config: False),
    ):
        yield


def _gather(keys: Any, values: Any, table: Any, length: Any, key: Any, value: Any, **start: Any) -> None:
    for cache, buffer in (keys, key), (values, value):
        buffer.copy_(cache[table[0].long()].flatten(0, 1))


def _scatter(
    key: Any, value: Any, key_cache: Any, value_cache: Any, slot_mapping: Any, cache_mode: str
) -> None:
    for cache, buffer in (key_cache, key), (value_cache, value):
        cache[slot_mapping.long() // cache.shape[1], slot_mapping.long() % cache.shape[1]] = buffer


def _reshape_and_cache(slot_indices: Any, **tensors: Any) -> None:
    _scatter(**tensors, slot_mapping=slot_indices, cache_mode="Norm")


class AscendRank:
    def __init__(self, config: Any, caches: Caches, host: str) -> None:
        self.caches = caches
        side = caches.side
        dcp = SimpleNamespace(world_size=side.dcp, rank_in_group=caches.dcp_rank)
        with mock.patch.dict(
            vars(engine),
            get_ip=lambda: host,
            get_tp_group=lambda: None,
            get_tensor_model_parallel_rank=lambda: caches.tp_rank,
            get_tensor_model_parallel_world_size=lambda: side.tp,
            get_pp_group=lambda: SimpleNamespace(rank_in_group=caches.pp_rank),
            get_pcp_group=lambda: SimpleNamespace(world_size=side.pcp, rank_in_group=caches.pcp_rank),
            get_dcp_group=lambda: dcp,
            get_decode_context_model_parallel_rank=lambda: dcp.rank_in_group,
            get_decode_context_model_parallel_world_size=lambda: dcp.world_size,
        ):
            self.connector = engine.MooncakeConnector(config, KVConnectorRole.WORKER, caches.config())
            self.worker = self.connector.connector_worker
            self.connector.register_kv_caches(caches.registered())

    def start(self, metadata: Any) -> None:
        self.connector.bind_connector_metadata(metadata)
        self.connector.start_load_kv(None)

    def wait(self, seconds: float = 20) -> None:
        """Until a decode rank has made its reads and sent its done signals."""
        thread, deadline = self.worker.kv_recv_thread, time.monotonic() + seconds
        if ONE_CACHE_GROUP:  # Its one thread marks a task as done before it sends the task's signal.
            thread.request_queue.put(None)
        while thread.request_queue.unfinished_tasks or vars(thread).get("active_peer_request_handlers"):
            if time.monotonic() > deadline:
                raise TimeoutError(f"decode rank {self.caches.tp_rank} is still busy after {seconds} s")
            time.sleep(0.0005)

    def report(self) -> tuple[set[str], set[str], set[int]]:
        """The requests that are finished, those that failed, and the blocks that failed."""
        if hasattr(self.worker, "get_transfer_results"):
            results = self.connector.get_transfer_results(set())
            finished, failed = results.finished_sending | results.finished_recving, results.failed_recving
        else:
            finished, failed = set().union(*self.connector.get_finished(set())), set()
        return finished, failed, self.connector.get_block_ids_with_load_errors()

    def close(self) -> None:
        """The connector's threads have no way to stop, and outlive every exception but this kind."""

        def stop(*args: object) -> None:
            raise SystemExit

        # Python ignores a thread's SystemExit, but a test runner's hook reports it.
        with mock.patch("threading.excepthook", threading.__excepthook__):
            self._stop_thread(stop)

    def _stop_thread(self, stop: Any) -> None:
        if thread := self.worker.kv_recv_thread:
            thread._submit_request = thread._handle_request = stop
            thread.request_queue.put({})
            thread.executor.shutdown(wait=False)
            for sockets in thread.remote_sockets.values():
                for socket in sockets:
                    socket.context.destroy(linger=0)
        else:
            thread = self.worker.kv_send_thread
            thread.task_tracker.update_done_task_count = stop
            with zmq.Context.instance().socket(zmq.REQ) as socket:
                socket.connect(f"tcp://{self.worker.side_channel_host}:{self.worker.handshake_port}")
                socket.send(msgspec.msgpack.encode((engine.DONE_RECVING_MSG, "", {})))
        thread.join(5)


class AscendServer:
    """One DP replica. With several `nodes`, its ranks listen on as many loopback addresses."""

    def __init__(
        self,
        role: str,
        model: Model,
        side: Layout,
        sizes: dict[str, Any],
        blocks: int,
        transport: CopyEngine,
        dp_rank: int = 0,
        nodes: int = 1,
        kv_port: int | None = None,
    ) -> None:
        self.kv_port = kv_port or free_ports(side.size) - dp_rank * side.size
        transfer = KVTransferConfig(
            kv_connector="MooncakeConnectorV1",
            kv_role=role,
            kv_port=self.kv_port,
            kv_connector_extra_config=sizes,
        )
        config = _config(model, side, transfer, dp_rank)
        self.ranks = []
        for rank in range(side.size):
            caches = Caches(model, side, rank, blocks)
            self.ranks.append(AscendRank(config, caches, f"127.0.0.{1 + rank * nodes // side.size}"))
            for tensors in caches.tensors.values():
                for tensor in tensors:
                    transport.add(tensor, self.ranks[-1])
        connector = engine.MooncakeConnector(config, KVConnectorRole.SCHEDULER, self.ranks[0].caches.config())
        connector.set_xfer_handshake_metadata(
            {index: rank.connector.get_handshake_metadata() for index, rank in enumerate(self.ranks)}
        )
        self.scheduler = connector.connector_scheduler
        """The scheduler half, behind the hand-off check, so that the ranks meet malformed requests too."""

    def close(self) -> None:
        for rank in self.ranks:
            rank.close()


def _config(model: Model, side: Layout, transfer: Any, dp_rank: int) -> Any:
    hf_config = model.hf_config()
    return SimpleNamespace(
        kv_transfer_config=transfer,
        speculative_config=None,
        compilation_config=SimpleNamespace(static_forward_context={}),
        scheduler_config=SimpleNamespace(disable_hybrid_kv_cache_manager=False),
        cache_config=SimpleNamespace(
            block_size=side.block_size, mamba_cache_mode="none", enable_prefix_caching=False
        ),
        model_config=SimpleNamespace(
            hf_config=hf_config,
            hf_text_config=hf_config,
            is_deepseek_mla=not model.heads,
            get_total_num_hidden_layers=lambda: LAYERS,
            get_total_num_kv_heads=lambda: hf_config.num_key_value_heads,
        ),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=side.tp,
            pipeline_parallel_size=side.pp,
            decode_context_parallel_size=side.dcp,
            prefill_context_parallel_size=side.pcp,
            data_parallel_size=dp_rank + 1,
            data_parallel_size_local=1,
            data_parallel_rank=dp_rank,
            data_parallel_index=dp_rank,
            data_parallel_rank_local=0,
            enable_fault_tolerance=False,
        ),
    )
