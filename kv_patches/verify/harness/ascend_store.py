"""Both halves of the real AscendStoreConnector. Lookup and I/O are scripted."""

import collections
import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import RequestStatus
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store import (
    ascend_store_connector,
    kv_transfer,
    pool_scheduler,
    pool_worker,
)
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend.mooncake_backend import MooncakeBackend

from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup, free_blocks

POOL = 64


def store(role: str, **options: object) -> dict[str, Any]:
    return {
        "kv_connector": "AscendStoreConnector",
        "kv_connector_module_path": ascend_store_connector.__name__,
        "kv_role": role,
        "kv_connector_extra_config": options,
    }


def idle_thread(kind: Any) -> Any:
    thread = object.__new__(kind)
    thread.done_task_lock, thread.finished_requests = threading.Lock(), set()
    thread.request_queue, thread.stored_requests = mock.Mock(), collections.defaultdict(int)
    thread.add_request = lambda transfer: thread.set_finished_request(transfer.req_id)
    return thread


class AscendStoreServer(Driver):
    def __init__(self, transfer: dict[str, Any], busy: bool) -> None:
        super().__init__(
            Setup(pool=POOL, block_size=16, async_scheduling=False, prefix_caching=True, transfer=transfer)
        )
        self.worker = worker = object.__new__(pool_worker.KVPoolWorker)
        worker.kv_send_thread = idle_thread(kv_transfer.KVCacheStoreSendingThread)
        worker.kv_recv_thread = idle_thread(kv_transfer.KVCacheStoreRecvingThread)
        worker.use_layerwise, worker.load_async, worker.tp_rank = False, True, 0
        worker.group_uses_align_state = [False]
        if busy:  # The ranks save only in a step that has a forward pass.
            self.add_request("busy", [3] * 4)

    def load(self) -> None:
        request = self.add_request("a", range(80))
        self.step()
        assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS

    def end_load(self) -> None:
        self.worker.kv_recv_thread.set_finished_request("a")
        self.step()

    def step(self, pulled: Iterable[str] = ()) -> None:
        batch = self.scheduler.schedule()
        metadata = getattr(batch.kv_connector_metadata, "metadata", [batch.kv_connector_metadata])[-1]
        if batch.total_num_scheduled_tokens:
            self.worker.wait_for_save(metadata)
        saved, loaded = self.worker.get_finished(batch.finished_req_ids, metadata)
        self.end_step(batch, KVConnectorOutput(finished_sending=saved, finished_recving={*loaded, *pulled}))

    def is_drained(self) -> bool:
        return free_blocks(self.scheduler) == POOL and not self.scheduler.has_requests()


@contextlib.contextmanager
def scripted_store() -> Iterator[None]:
    client = mock.Mock(lookup=lambda tokens, *args, **kwargs: 64 * (tokens >= 64))
    with (
        mock.patch.object(pool_scheduler, "LookupKeyClient", lambda config: client),
        mock.patch.object(MooncakeBackend, "create_scheduler_client", lambda config: None),
        mock.patch.object(torch.npu, "Event", mock.Mock, create=True),
    ):
        yield
