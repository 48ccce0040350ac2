import asyncio
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("vllm_omni")

from vllm import SamplingParams
from vllm.v1.request import RequestStatus
from vllm_omni.core.sched import omni_ar_scheduler
from vllm_omni.distributed.omni_connectors.transfer_adapter import chunk_transfer_adapter
from vllm_omni.request import OmniRequest

from kv_patches.omni.connectors import abort_notices, aborts
from kv_patches.omni.connectors.releases import NOTES_FINISHED_STAGES
from kv_patches.runtime.build import Build
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.omni_connector_stage import Pipeline, StageClient
from kv_patches.verify.harness.omni_connectors import EDGE, eventually, pool_in_use, received


def request_for(request_id, **sampling):
    return OmniRequest(
        request_id=request_id,
        external_req_id=request_id,
        prompt_token_ids=[1],
        sampling_params=SamplingParams(**sampling),
        pooling_params=None,
    )


@pytest.fixture(params=["shared memory", "transfer engine"])
def sender(request, rig):
    """With `unread()`, the number of payloads that it holds."""
    if request.param == "shared memory":
        sender = rig.shared_memory()
        sender.unread = lambda: len(rig.files()) / 2
    else:
        sender = rig.sender()
        sender.stage_id = 0
        sender.unread = lambda: pool_in_use(sender) / 4096
    return sender


@pytest.fixture
def stage():
    return StageClient()


@pytest.fixture
def pipeline(rig, stage):
    pipeline = Pipeline(stage, StageClient())
    pipeline.admit(rig.tag)
    return pipeline


# Aborts from the orchestrator.


def test_an_abort_discards_only_its_requests_payloads(rig, sender, pipeline, stage):
    for key in ("{}_0_0", "{}_0_0_1_0", "omni_0_to_1_kv_cache_{}", "{}_retry_0_0"):
        sender.put(*EDGE, key.format(rig.tag), {"a": 1})
    pipeline.abort(rig.tag)
    assert sender.unread() == 1
    assert len(stage.worker_calls) == 1


def test_a_request_whose_id_spells_anothers_key_does_not_take_it_along(rig, sender, pipeline):
    sender.put(*EDGE, f"{rig.tag}_0_0", {"a": 1})
    pipeline.admit(f"{rig.tag}_0_0")
    pipeline.abort(f"{rig.tag}_0_0")
    assert sender.unread() == 1


def test_a_put_after_the_abort_succeeds_and_leaves_nothing(rig, sender, pipeline):
    pipeline.abort(rig.tag)
    assert sender.put(*EDGE, f"{rig.tag}_0_0", {"a": 1})[0]
    assert sender.unread() == 0


def test_a_new_request_with_the_same_id_keeps_its_payloads(rig, sender, pipeline, stage):
    pipeline.abort(rig.tag)
    stage.core.add_request(request_for(rig.tag))
    sender.put(*EDGE, f"{rig.tag}_0_0", {"a": 1})
    assert sender.unread() == 1
    assert len(stage.worker_calls) == 2


def test_an_ordinary_request_costs_the_workers_no_call(rig, stage):
    stage.core.add_request(request_for(rig.tag))
    assert stage.core.scheduler.add_request.called
    assert stage.worker_calls == []
    assert "add_request" not in vars(stage.core)


def test_a_pipeline_of_one_stage_is_told_nothing(rig, stage):
    pipeline = Pipeline(stage)
    pipeline.admit(rig.tag)
    pipeline.abort(rig.tag)
    assert not pipeline.orchestrator.request_states
    assert stage.worker_calls == []


def test_a_notice_that_comes_after_the_ids_next_request_leaves_that_alone(rig, sender, stage):
    pipeline = Pipeline(stage, stage)
    pipeline.admit(rig.tag)
    stage.core.scheduler.requests[rig.tag] = request_for(rig.tag)
    pipeline.abort(rig.tag)
    sender.put(*EDGE, f"{rig.tag}_0_0", {"a": 1})
    assert sender.unread() == 1


def test_no_call_fails_on_a_worker_without_the_package(rig, log):
    """A failed call leaves the executor's other replies unread, and one in `add_request` ends the engine."""
    stage = StageClient(worker=object())
    pipeline = Pipeline(stage, StageClient())
    pipeline.admit(rig.tag)
    pipeline.abort(rig.tag)
    stage.core.add_request(request_for(rig.tag))
    assert stage.core.scheduler.add_request.called
    assert log.text == ""
    without = (
        "import pickle, sys; sys.modules['kv_patches'] = None; pickle.load(sys.stdin.buffer)(0, 'a', [])"
    )
    subprocess.run([sys.executable, "-c", without], input=stage.worker_calls[0], check=True, timeout=60)


def test_a_payload_that_cannot_be_discarded_fails_neither_the_abort_nor_a_put(rig, pipeline, stage, log):
    sender = rig.sender()
    sender.put(*EDGE, f"{rig.tag}_0_0", {"a": 1})
    with mock.patch.object(sender, "cleanup", side_effect=OSError("read-only")):
        pipeline.abort(rig.tag)
        assert sender.put(*EDGE, f"{rig.tag}_0_1", {"a": 1})[0]
    assert len(stage.worker_calls) == 1
    assert "read-only" in log.text


def test_a_stop_string_keeps_the_payload_for_the_next_stage(rig, sender, stage):
    stage.core.abort_requests([rig.tag])
    sender.put(*EDGE, f"{rig.tag}_0_0", {"a": 1})
    assert sender.unread() == 1


def test_a_request_that_has_ended_keeps_its_payload(rig, sender, stage):
    sender.put(*EDGE, f"{rig.tag}_0_0", {"a": 1})
    Pipeline(stage, StageClient()).abort(rig.tag)
    assert sender.unread() == 1


@pytest.mark.skipif(not NOTES_FINISHED_STAGES.holds(Build.installed()), reason="it cannot tell how one ended")
@pytest.mark.parametrize(("ending", "left"), [("answered", 0), ("left early", 2), ("ids reused", 2)])
def test_the_unread_chunks_of_answered_requests_go_in_one_call(rig, sender, stage, monkeypatch, ending, left):
    pipeline, names = Pipeline(stage, StageClient()), [f"{rig.tag}a", f"{rig.tag}b"]
    monkeypatch.setattr(abort_notices, "COLLECT_S", 0)

    async def story():
        for name in names:
            pipeline.admit(name)
            state = pipeline.orchestrator.request_states[name]
            state.final_stage_id = 1
            state.finished_final_output_stage_ids.update([0] if ending == "left early" else [0, 1])
            sender.put(*EDGE, f"{name}_0_7", {"a": 1})
            await pipeline.orchestrator._cleanup_request_ids([name])
            if ending == "ids reused":
                pipeline.admit(name)
        await asyncio.sleep(0.001)
        await asyncio.gather(*abort_notices._calls)

    asyncio.run(story())
    assert sender.unread() == left
    assert len(stage.worker_calls) == (not left)


def test_a_stock_stage_does_not_fail_the_abort(rig, sender, stage, log):
    stock = StageClient()
    stock.call_utility_async = mock.AsyncMock(side_effect=Exception("no such method"))
    pipeline = Pipeline(stock, stage)
    pipeline.admit(rig.tag)
    sender.put(*EDGE, f"{rig.tag}_0_0", {"a": 1})
    pipeline.abort(rig.tag)
    assert "no such method" in log.text
    assert sender.unread() == 0
    assert not pipeline.orchestrator.request_states


@pytest.mark.slow
def test_a_diffusion_stage_that_sends_is_told_too(rig, sender):
    if not Build.installed().source.exists("vllm_omni.diffusion.worker.stage_payload"):
        pytest.skip("diffusion stages do not send on this release")
    from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker, WorkerWrapperBase

    worker = object.__new__(WorkerWrapperBase)
    worker.worker = object.__new__(DiffusionWorker)
    first, last = (mock.AsyncMock(stage_type="diffusion", final_output=False) for _ in range(2))
    first.collective_rpc_async.side_effect = lambda method, args: worker.execute_method(method, *args)
    pipeline = Pipeline(first, last)
    pipeline.admit(rig.tag)
    sender.put(*EDGE, f"{rig.tag}_0_0", {"a": 1})
    pipeline.abort(rig.tag)
    assert sender.unread() == 0
    assert not last.collective_rpc_async.called


@pytest.mark.parametrize("then", ["read", "left", "id reused"])
def test_a_diffusion_stage_that_has_the_request_still_finds_its_payload(
    rig, sender, stage, then, monkeypatch
):
    """Its worker cannot be interrupted, and would wait 30 s for the payload while other requests queue."""
    pipeline = Pipeline(stage, mock.AsyncMock(stage_type="diffusion", final_output=False))
    pipeline.admit(rig.tag)
    pipeline.orchestrator.request_states[rig.tag].stage_submit_ts.update({0: 1.0, 1: 2.0})
    monkeypatch.setattr(abort_notices, "RECEIVE_S", 0.01)
    key = f"omni_0_to_1_kv_cache_{rig.tag}"

    async def story():
        await pipeline.start_abort(rig.tag)
        sender.put(*EDGE, key, {"a": 1})
        if then == "read":
            receiver = rig.receiver() if hasattr(sender, "pool") else rig.shared_memory()
            address = {"source_host": "127.0.0.1", "source_port": vars(sender).get("zmq_port")}
            assert received(receiver.get(*EDGE, key, address)) == {"a": 1}
        elif then == "id reused":
            pipeline.admit(rig.tag)
        while abort_notices._calls:
            await asyncio.sleep(0.001)

    asyncio.run(story())
    assert eventually(lambda: sender.unread() == (then == "id reused"), 2)


def test_only_the_latest_aborts_are_remembered():
    record = aborts.Aborts()
    record.abort(map(str, range(aborts.REMEMBERED + 1)))
    assert "0" not in record
    assert "1" in record


# Aborts in a scheduler that streams chunks.


class Stream:
    def __init__(self, sender):
        adapter_class = chunk_transfer_adapter.OmniChunkTransferAdapter
        model = SimpleNamespace(stage_id=0, async_chunk=True, max_model_len=64, hf_config=None)
        config = SimpleNamespace(model_config=model, scheduler_config=SimpleNamespace(max_num_seqs=4))
        with mock.patch.object(adapter_class, "create_connector", return_value=sender):
            self.adapter = adapter_class(config)
        self.adapter.custom_process_next_stage_input_func = self._payload
        self.may_send = threading.Event()
        self.may_send.set()
        self.sender = sender

    def _payload(self, **_):
        self.may_send.wait(10)
        return vars(chunk_transfer_adapter).get("OmniPayloadStruct", lambda: {"a": 1})()

    def abort(self, request):
        requests = {request.request_id: request}
        if hasattr(self.adapter, "finish_requests"):
            self.adapter.finish_requests(iter(requests), RequestStatus.FINISHED_ABORTED, requests)
            return
        setup = engine.Setup(
            async_scheduling=False, scheduler=f"{omni_ar_scheduler.__name__}.OmniARScheduler"
        )
        with (
            mock.patch.dict(vars(engine.make_config(setup).model_config), async_chunk=True),
            mock.patch.object(omni_ar_scheduler, "OmniChunkTransferAdapter", return_value=self.adapter),
        ):
            scheduler = engine.make_scheduler(setup)
        scheduler.add_request(request)
        assert scheduler.finish_requests(iter(requests), RequestStatus.FINISHED_ABORTED)

    def drain(self, tag):
        """Sends another request's chunk through the queue, and removes it."""
        self.adapter.save_async(None, request_for(f"{tag}last"))
        assert eventually(lambda: self.adapter.put_req_chunk.get(f"{tag}last"))
        self.sender.cleanup(f"{tag}last_0_0")
        self.adapter.cleanup_sender(f"{tag}last")


@pytest.fixture
def stream(sender):
    stream = Stream(sender)
    yield stream
    stream.adapter.stop_event.set()


def test_an_aborted_stream_leaves_neither_sent_nor_queued_chunks(rig, sender, stream):
    request = request_for(rig.tag)
    stream.adapter.save_async(None, request)
    assert eventually(lambda: sender.unread() == 1)
    stream.may_send.clear()
    stream.adapter.save_async(None, request)
    stream.abort(request)
    stream.may_send.set()
    stream.drain(rig.tag)
    assert eventually(lambda: sender.unread() == 0, 2)
    assert rig.tag not in stream.adapter.put_req_chunk


def test_a_stream_with_the_id_of_an_aborted_one_starts_at_chunk_0(rig, sender, stream):
    request = request_for(rig.tag)
    for _ in range(2):
        stream.adapter.save_async(None, request)
    stream.drain(rig.tag)
    stream.abort(request)
    stream.adapter.save_async(None, request_for(rig.tag))
    assert eventually(lambda: stream.adapter.put_req_chunk.get(rig.tag) == 1 == sender.unread(), 2)
    receiver = rig.receiver() if hasattr(sender, "pool") else rig.shared_memory()
    address = {"source_host": "127.0.0.1", "source_port": vars(sender).get("zmq_port")}
    assert received(receiver.get(*EDGE, f"{rig.tag}_0_0", address))


@pytest.mark.parametrize("sender", ["transfer engine"], indirect=True)
@pytest.mark.parametrize("ending", ["stop string", "end of streamed input"])
def test_a_stream_that_vllm_ends_by_an_abort_keeps_its_chunks(rig, sender, stream, ending):
    request = request_for(rig.tag, stop=["."] if ending == "stop string" else [])
    request.resumable = ending != "stop string"
    stream.adapter.save_async(None, request)
    assert eventually(lambda: sender.unread() == 1)
    stream.abort(request)
    stream.drain(rig.tag)
    assert sender.unread() == 1
