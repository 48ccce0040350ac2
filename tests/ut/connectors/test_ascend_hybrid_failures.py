import queue
import threading
import time
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.connectors.ascend_mooncake import hold_answers, rejections
from kv_patches.verify.harness.handoff.ascend import AscendScheduling
from kv_patches.verify.harness.reports import ascend_hybrid
from kv_patches.verify.harness.reports.decoder import ONE_GROUP, TWO_GROUPS, Decoder, Ending
from tests.ut.simulation.stock_limits import before


@pytest.mark.parametrize("windows", [ONE_GROUP, TWO_GROUPS])
@pytest.mark.parametrize(("policy", "failed"), [("fail", Ending.ERROR), ("recompute", Ending.RECOMPUTED)])
def test_a_failed_read_ends_as_the_policy_says_and_spares_the_next(windows, policy, failed, mocker):
    mocker.patch.object(ascend_hybrid.module, "get_ascend_config").return_value.enable_kv_nz = False
    decoder, codes, started = Decoder(windows, policy), [-1, 0], threading.Semaphore(0)
    connector = ascend_hybrid.make_connector(decoder, lambda: started.acquire(timeout=20) and codes.pop(0))
    for request_id in "ab":
        ascend_hybrid.start_load(connector, ascend_hybrid.metadata_of(request_id, decoder.admit(request_id)))
        started.release()
        decoder.follow(connector)
    assert decoder.endings == {"a": failed, "b": Ending.RESUMED}
    assert decoder.is_idle


def test_a_read_that_fails_before_its_start_is_noted_is_still_reported():
    decoder = Decoder()
    connector = ascend_hybrid.make_connector(decoder, lambda: -1)
    thread, ended = connector.connector_worker.kv_recv_thread, threading.Event()
    thread._send_done_recv_signal = lambda *_: ended.set()
    note = thread.task_tracker.add_req_to_process
    thread.task_tracker.add_req_to_process = lambda request_id: (ended.wait(0.3), note(request_id))
    ascend_hybrid.start_load(connector, ascend_hybrid.metadata_of("a", decoder.admit("a")))
    decoder.follow(connector)
    assert decoder.endings == {"a": Ending.ERROR}
    assert decoder.is_idle


def test_a_read_of_kv_that_the_prefill_rank_has_freed_is_a_failed_load(mocker):
    mocker.patch.object(ascend_hybrid.module, "get_ascend_config").return_value.enable_kv_nz = False
    decoder = Decoder()
    connector = ascend_hybrid.make_connector(decoder, lambda: 0)
    memory, answers = hold_answers.memory_of(1, [0]), [False, True]

    def ask(task, seconds, kind, *token):
        return hold_answers.HoldAnswer(kind == hold_answers.IS_HELD and answers.pop(0), memory)

    connector.connector_worker.kv_recv_thread.engine.ask = ask
    for request_id in "ab":
        ascend_hybrid.start_load(connector, ascend_hybrid.metadata_of(request_id, decoder.admit(request_id)))
        decoder.follow(connector)
    assert decoder.endings == {"a": Ending.ERROR, "b": Ending.RESUMED}


@pytest.mark.patch("worker.ascend-leases")
@pytest.mark.skipif(before("0.21"), reason="this release tells no connector of a rejected request")
@pytest.mark.parametrize("under_multi", [False, True])
def test_a_rejected_request_releases_its_prefill_server_once(under_multi):
    prefill = AscendScheduling("MooncakeHybridConnector", "kv_producer")
    decode = AscendScheduling("MooncakeHybridConnector", "kv_consumer", under_multi=under_multi)
    params, released = prefill.hand_off(list(range(10))), queue.SimpleQueue()
    for name, given in ("rejected", params), ("malformed", {"do_remote_prefill": True}):
        sampling = {"extra_args": {"kv_transfer_params": given}}
        decode.add_request(name, [0], sampling=sampling, abort_immediately=True)
        decode.abort(name)
    metadata = decode.scheduler.schedule().kv_connector_metadata
    [metadata] = getattr(metadata, "metadata", [metadata])
    assert list(metadata.requests) == ["rejected"]

    connector = ascend_hybrid.make_connector(Decoder(), lambda: -1)
    connector.connector_worker.kv_recv_thread._send_done_recv_signal = lambda name, *_: released.put(name)
    ascend_hybrid.start_load(connector, metadata)
    assert released.get(timeout=30) == params["remote_request_id"]
    assert (connector.get_finished(set())[1], connector.get_block_ids_with_load_errors()) == (set(), set())


def test_a_leg_that_is_aborted_in_the_queue_releases_nothing_and_its_repeat_is_loaded():
    prefill = AscendScheduling("MooncakeHybridConnector", "kv_producer")
    decode = AscendScheduling("MooncakeHybridConnector", "kv_consumer")
    params = prefill.hand_off(list(range(10)))
    decode.add_request("first", range(10), sampling={"extra_args": {"kv_transfer_params": dict(params)}})
    decode.abort("first")
    decode.add_request("repeat", range(10), sampling={"extra_args": {"kv_transfer_params": dict(params)}})
    loads = decode.scheduler.schedule().kv_connector_metadata.requests
    assert list(loads) == ["repeat"]
    assert loads["repeat"].num_external_tokens


@pytest.mark.patch("worker.ascend-leases")
@pytest.mark.parametrize("is_busy", [False, True])
def test_an_aborted_leg_that_nobody_repeats_releases_its_prefill_server_once(is_busy, monkeypatch):
    prefill = AscendScheduling("MooncakeHybridConnector", "kv_producer")
    decode = AscendScheduling("MooncakeHybridConnector", "kv_consumer")
    params = prefill.hand_off(list(range(10)))

    def released():
        step = decode.scheduler.schedule()
        decode.end_step(step)
        return {name: load.num_external_tokens for name, load in step.kv_connector_metadata.requests.items()}

    if is_busy:
        decode.add_request("other", range(10), 20)
    decode.add_request("left", range(10), sampling={"extra_args": {"kv_transfer_params": dict(params)}})
    decode.abort("left")
    if is_busy:
        assert released() == {}
        later = time.monotonic() + rejections.REPEAT_S
        monkeypatch.setattr(rejections, "time", SimpleNamespace(monotonic=lambda: later))
    assert (released(), released()) == ({"left": 0}, {})
    assert decode.send(list(range(10)), params) == (10, None, None)


@pytest.mark.patch("worker.ascend-leases")
@pytest.mark.skipif(before("0.28"), reason="this release has no pull connector")
def test_the_pull_connector_releases_the_prefill_server_of_such_a_request_too():
    prefill, decode = (
        AscendScheduling("MooncakePullConnector", role) for role in ("kv_producer", "kv_consumer")
    )
    params = prefill.hand_off(list(range(10)))
    decode.add_request("rejected", range(10), sampling={"extra_args": {"kv_transfer_params": dict(params)}})
    decode.abort("rejected")
    address = (params[f"remote_{name}"] for name in ("host", "port", "request_id"))
    decode.half._recving_thread.add_request.assert_called_once_with(*address)
