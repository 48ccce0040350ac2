"""An abort during a load, on both halves of the real AscendStoreConnector. Lookup and I/O are scripted."""

import collections
import threading
from unittest import mock

import pytest

from kv_patches.runtime.build import Build
from kv_patches.scheduler.block_ownership import ASCEND_STORE_HOOK

if not ASCEND_STORE_HOOK.when.holds(Build.installed()):
    pytest.skip("needs a vllm-ascend whose store filters its reports", allow_module_level=True)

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

from kv_patches.verify.harness import peer
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup, free_blocks

POOL = 64


def store(role, **options):
    return {
        "kv_connector": "AscendStoreConnector",
        "kv_connector_module_path": ascend_store_connector.__name__,
        "kv_role": role,
        "kv_connector_extra_config": options,
    }


def idle_thread(kind):
    thread = object.__new__(kind)
    thread.done_task_lock, thread.finished_requests = threading.Lock(), set()
    thread.request_queue, thread.stored_requests = mock.Mock(), collections.defaultdict(int)
    thread.add_request = lambda transfer: thread.set_finished_request(transfer.req_id)
    return thread


class Server(Driver):
    def __init__(self, transfer, busy):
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

    def load(self):
        request = self.add_request("a", range(80))
        self.step()
        assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS

    def end_load(self):
        self.worker.kv_recv_thread.set_finished_request("a")
        self.step()

    def step(self, pulled=()):
        batch = self.scheduler.schedule()
        metadata = getattr(batch.kv_connector_metadata, "metadata", [batch.kv_connector_metadata])[-1]
        if batch.total_num_scheduled_tokens:
            self.worker.wait_for_save(metadata)
        saved, loaded = self.worker.get_finished(batch.finished_req_ids, metadata)
        self.end_step(batch, KVConnectorOutput(finished_sending=saved, finished_recving={*loaded, *pulled}))

    def is_drained(self):
        return free_blocks(self.scheduler) == POOL and not self.scheduler.has_requests()


@pytest.fixture(autouse=True)
def scripted_store(monkeypatch):
    client = mock.Mock(lookup=lambda tokens, *args, **kwargs: 64 * (tokens >= 64))
    monkeypatch.setattr(pool_scheduler, "LookupKeyClient", lambda config: client)
    monkeypatch.setattr(MooncakeBackend, "create_scheduler_client", lambda config: None)
    monkeypatch.setattr(torch.npu, "Event", mock.Mock, raising=False)


@pytest.mark.parametrize("busy", [False, True])
def test_the_stores_own_load_keeps_its_blocks_until_it_ends_and_no_longer(busy):
    server = Server(store("kv_both", load_async=True), busy)
    server.load()
    server.abort("a")
    for _ in range(3):
        server.step()
    assert free_blocks(server.scheduler) == POOL - 4
    server.end_load()
    assert server.is_drained()


def test_an_abort_between_the_load_and_the_first_step_frees_the_blocks():
    server = Server(store("kv_both", load_async=True), busy=False)
    server.load()
    server.end_load()
    server.abort("a")
    server.step()
    assert server.is_drained()


def test_a_loaded_request_that_has_run_is_still_held_for_its_save():
    server = Server(store("kv_both", load_async=True), busy=False)
    server.load()
    server.end_load()
    server.step()
    assert server.scheduler.requests["a"].is_finished()
    server.step()
    assert server.is_drained()


def test_the_load_of_another_connector_waits_for_no_save():
    children = [peer.transfer("kv_consumer"), store("kv_consumer", consumer_is_to_put=True)]
    both = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}}
    server = Server({**both, "kv_role": "kv_consumer"}, busy=True)
    server.scheduler.connector._connectors[0].peer.scripts["a"] = peer.Transfers(peer.Load(79))
    server.load()
    server.abort("a")
    server.step()
    assert free_blocks(server.scheduler) == POOL - 5
    server.step(pulled={"a"})
    assert server.is_drained()
