"""`MultiConnector` with the engine's own children. Scripted ones are in the simulation."""

import pickle

import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.v1.request import RequestStatus

from kv_patches.verify.harness import peer
from kv_patches.verify.harness.reports import stages
from kv_patches.verify.harness.reports.decoder import BLOCK_SIZE, Decoder, Ending
from tests.ut.connectors import mooncake_sockets as mooncake

pytestmark = pytest.mark.patch("worker.multi-connector-transfers")


def multi(*children):
    extra = {"connectors": list(children)}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


@pytest.fixture
def prefill():
    yield (server := mooncake.Prefill())
    server.die()


def test_no_step_names_the_package(prefill):
    server, sent = mooncake.DecodeServer(connector=multi(mooncake.CONSUMER, mooncake.CONSUMER)), []
    end_step = server.end_step
    server.end_step = lambda step, report: (sent.append((step, report)), end_step(step, report))
    server.add("a", prefill)
    assert server.run(until=prefill.workers[0].has_message)
    prefill.workers[0].await_pull()
    prefill.workers[0].answer(ok_reqs=["a"])
    assert server.run(until=lambda: not server.scheduler.has_requests())
    assert server.endings == {"a": Ending.RESUMED}
    updates = {update[0] for step, _ in sent for update in step.kv_connector_metadata.kv_patches_updates}
    assert updates == {"Admitted", "Finished", "StillAwaited"}
    assert b"kv_patches." not in pickle.dumps(sent)


def test_a_rank_passes_every_report_under_a_scheduler_that_tells_it_nothing(prefill, monkeypatch):
    def as_stock(metadata):
        del metadata.kv_patches_updates
        return metadata

    monkeypatch.setattr(stages, "between_processes", as_stock)
    server = mooncake.DecodeServer(connector=multi(mooncake.CONSUMER, mooncake.CONSUMER))
    server.add("a", prefill)
    assert server.run(until=prefill.workers[0].has_message)
    prefill.workers[0].await_pull()
    prefill.workers[0].answer(ok_reqs=["a"])
    assert server.run(until=lambda: server.is_idle)
    assert server.endings == {"a": Ending.RESUMED}


def test_it_stands_aside_for_a_child_that_judges_its_own_reports(log):
    ports = {"host_ip": "127.0.0.1", "handshake_port": 1, "notify_port": 2}
    moriio = {"kv_connector": "MoRIIOConnector", "kv_role": "kv_producer", "kv_connector_extra_config": ports}
    server = Decoder(connector=multi(moriio, mooncake.CONSUMER))
    server.add_request("a", [7] * 8, 4)
    step = server.scheduler.schedule()
    assert server.scheduler.requests["a"].status == RequestStatus.RUNNING
    assert "kv_patches_updates" not in vars(step.kv_connector_metadata)
    assert "stands aside, since MoRIIOConnector" in log.text


class RangeConnector(peer.PeerConnector):
    """Each child has one block more than the one before it, and saves every request."""

    supports_load_range = True

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return (self.child + 1) * BLOCK_SIZE, True

    def update_state_after_alloc_for_range(self, request, blocks, load_range): ...

    def request_finished_all_groups(self, request, block_ids):
        return True, None


@pytest.mark.skipif(not hasattr(peer.base, "KVLoadRange"), reason="one child loads a whole request here")
def test_a_load_that_two_children_share_ends_with_the_second_even_after_an_abort():
    child = {"kv_connector": "RangeConnector", "kv_connector_module_path": __name__, "kv_role": "kv_both"}
    connector = multi(child, child)
    connector["kv_connector_extra_config"]["load_policy"] = "range_aware"
    scheduler = (server := Decoder(connector=connector)).scheduler
    role = peer.base.KVConnectorRole.WORKER
    rank = type(scheduler.connector)(scheduler.vllm_config, role, scheduler.kv_cache_config)
    scheduler.connector._connectors[1].child = 1
    server.add_request("a", [7] * (2 * BLOCK_SIZE + 1), 4)
    rank.bind_connector_metadata(scheduler.schedule().kv_connector_metadata)
    scheduler.finish_requests("a", RequestStatus.FINISHED_ABORTED)
    rank.bind_connector_metadata(scheduler.schedule().kv_connector_metadata)
    loaded = []
    for each in rank._connectors:
        each._reports.loaded.add("a")
        loaded.append(rank.get_transfer_results(set()).finished_recving)
        each._reports.loaded.clear()
    assert loaded == [set(), {"a"}]
