"""vllm-ascend's hybrid connector on a decode rank. The transfer engine and the prefill side are scripted."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm_ascend.distributed.kv_transfer.kv_p2p import mooncake_hybrid_connector as module

from kv_patches.connectors.ascend_mooncake.leases import HoldChecks
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.reports.decoder import Decoder, only_rank, remote_parameters

PORT = 1000


def make_connector(decoder: Decoder, read: Callable[[], int], prefill_tp: int = 1) -> Any:
    """`read` gives the transfer engine's return code for each read."""
    sizes = {"prefill": {"tp_size": prefill_tp, "dp_size": 1}, "decode": {"tp_size": 1, "dp_size": 1}}
    transfer = {"kv_connector": "MooncakeHybridConnector", "kv_role": "kv_consumer"}
    setup = dataclasses.replace(decoder.setup, transfer={**transfer, "kv_connector_extra_config": sizes})
    config, caches = engine.make_config(setup), engine.make_cache_config(setup)
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    with only_rank(
        module, config, global_te=mock.Mock(), get_ascend_config=mock.Mock(), inject_qos=mock.Mock()
    ):
        connector = module.MooncakeConnector(config, KVConnectorRole.WORKER, caches)
    worker = connector.connector_worker
    worker.engine.batch_transfer_sync_read = lambda *_: read()
    worker.use_mla = worker.use_sparse = False
    worker.kv_recv_thread = thread = module.KVCacheRecvingThread(
        tp_rank=0,
        tp_size=1,
        _prefill_pp_size=1,
        engine=worker.engine,
        local_engine_id="decode",
        local_handshake_port=PORT,
        side_channel_port=PORT,
        local_kv_caches_base_addr=[0],
        block_len_per_addr=[64],
        block_stride_per_addr=[64],
        addr_group_idx=[],
        mamba_ssm_size=(0, 0),
        use_hybrid=worker.use_hybrid,
        has_mamba=False,
        hma_group_size=worker.hma_group_size,
        ready_event=threading.Event(),
        vllm_config=config,
        kv_cache_config=caches,
        kv_caches={"layer.0": (torch.zeros(1),)},
    )
    _meet_prefill(thread, prefill_tp)
    thread.start()
    return connector


def _meet_prefill(thread: Any, prefill_tp: int) -> None:
    """Leaves the thread as a handshake does, and opens no socket."""
    learnt = {
        "kv_caches_base_addr": [0],
        "remote_te_port": 1,
        "remote_block_lens": [64 // prefill_tp],
        "remote_block_strides": [64 // prefill_tp],
    }
    for name in learnt.keys() & vars(thread).keys():
        getattr(thread, name)["prefill"] = dict.fromkeys(range(PORT, PORT + prefill_tp), learnt[name])
    thread._send_done_recv_signal = lambda *_: None
    thread.engine = HoldChecks(thread)
    vars(thread.engine)["ask"] = lambda *_: None  # As a stock prefill rank answers.


def metadata_of(request_id: str, groups: list[list[int]]) -> Any:
    metadata = module.MooncakeConnectorMetadata()
    metadata.add_new_req(request_id, groups, 1, remote_parameters(request_id, groups, PORT))
    metadata.reqs_in_batch.add(request_id)
    return metadata


def start_load(connector: Any, metadata: Any) -> None:
    connector.bind_connector_metadata(metadata)
    connector.start_load_kv(None)
