"""The reading thread of `MooncakeConnectorV2` before 0.30, which reports a failure by its blocks."""

import inspect
import socket
import threading
from unittest import mock

import pytest

pytest.importorskip("vllm_ascend")

import torch

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.handoff.ascend import FOLDER, AscendScheduling
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.skipif(before("0.28") or not before("0.30"), reason="this is for 0.28 and 0.29")
PROMPT = list(range(10))


def start_sender(half):
    module = pytest.importorskip(f"{FOLDER}.mooncake.pull_scheduler")
    with socket.create_server(("127.0.0.1", 0)) as free:
        half.side_channel_host, half.side_channel_port = free.getsockname()
    half._sending_thread = None
    with mock.patch.object(
        module.MooncakeSchedulerSendingThread, "_merge_metadata_by_pp_rank", lambda *_: {}
    ):
        half.set_xfer_handshake_metadata_from_workers({0: None})


def read(decode, load, error):
    """The blocks that a rank reports as failed. Its transport raises `error`, if there is one."""
    cls = pytest.importorskip(f"{FOLDER}.mooncake.pull_worker").MooncakePullRecvingThread
    arguments = {name: mock.MagicMock() for name in inspect.signature(cls).parameters}
    arguments |= {"kv_cache_config": decode.half.kv_cache_config, "pcp_size": 1}
    with mock.patch.object(torch, "npu", create=True):
        thread = cls(**arguments | {"ready_event": threading.Event()})
        thread._get_remote_metadata = mock.MagicMock()
        thread.remote_tp_rank_groups[load.remote_engine_id] = {0: {}}
        thread.remote_layer_index_pairs[load.remote_engine_id] = {0: []}
        thread._build_transfer_block_buckets = lambda *_: ({0: {}}, {0: {"load"}})
        thread._execute_tp_transfer_bucket = mock.Mock(side_effect=error)
        thread.start()
        thread.add_requests(load.remote_engine_id, {"load": load})
        thread.request_queue.join()
    assert thread.get_and_clear_finished_requests() == {"load"}
    return thread.get_and_clear_invalid_block_ids()


@pytest.mark.parametrize("windows", [(None,), (None, 64)])
@pytest.mark.parametrize("fault", [None, "read", "freed"])
def test_a_failed_or_late_read_is_computed_again_with_any_number_of_cache_groups(fault, windows):
    transfer = {"kv_load_failure_policy": "recompute"}
    setup = engine.Setup(async_scheduling=False, windows=windows, transfer=transfer)
    prefill, decode = (
        AscendScheduling("MooncakePullConnector", role, setup) for role in ("kv_producer", "kv_consumer")
    )
    start_sender(prefill.half)
    _, load, _ = decode.send(PROMPT, params := prefill.hand_off(PROMPT))
    if fault == "freed":
        prefill.half._sending_thread._handle_finished_request(params["remote_request_id"])
    failed = read(decode, load, RuntimeError("the read has failed") if fault == "read" else None)
    decode.run_steps(finished_recving=set(decode.scheduler.requests), invalid_block_ids=failed)
    assert decode.scheduler.schedule().total_num_scheduled_tokens == (len(PROMPT) if fault else 1)
