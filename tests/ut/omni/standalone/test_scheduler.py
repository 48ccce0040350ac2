"""vllm-omni's own schedulers, for a middle stage. The worker is scripted."""

import time
from collections import deque

import pytest

from kv_patches.engine import added_fields
from kv_patches.omni.standalone import scheduler as reasons

HANDLE = {"source_host": "127.0.0.1", "source_port": 25100, "remote_request_id": "upstream"}
SCHEDULERS = {
    "ar": "vllm_omni.core.sched.omni_ar_scheduler.OmniARScheduler",
    "generation": "vllm_omni.core.sched.omni_generation_scheduler.OmniGenerationScheduler",
}


class Engine:
    def __init__(self, kind):
        from vllm_omni.outputs import OmniModelRunnerOutput

        from kv_patches.verify.harness.driver import Driver
        from kv_patches.verify.harness.engine import Setup

        self.driver = Driver(Setup(async_scheduling=False, scheduler=SCHEDULERS[kind]), OmniModelRunnerOutput)
        self.scheduler = self.driver.scheduler

    def add(self, name, **extra_args):
        self.driver.add_request(name, [0], sampling={"extra_args": extra_args})

    def add_by_handle(self, name):
        self.add(name, **{added_fields.HANDLE: HANDLE, added_fields.INPUT_LIMIT: 4})

    def step(self, **arrived):
        """Returns the outputs by request. `arrived` has the codes of each payload that came."""
        from vllm_omni.outputs import OmniConnectorOutput

        self.last = self.scheduler.schedule()
        metadata = {name: {"code_predictor_codes": codes} for name, codes in arrived.items()}
        report = OmniConnectorOutput(stage_recv_req_ids=set(arrived), request_metadata=metadata)
        report.sender = ("127.0.0.1", 25200)
        outputs = self.driver.end_step(self.last, omni_connector_output=report)
        assert len({output.request_id for output in outputs}) == len(outputs)
        return {output.request_id: output for output in outputs}

    def remembered(self):
        tables = [t for name, t in vars(self.scheduler.input_coordinator).items() if name != "_kv_patches"]
        return [*self.scheduler.requests, *(t for t in tables if isinstance(t, dict | set | deque) and t)]


@pytest.fixture(params=SCHEDULERS)
def engine(supported, request, monkeypatch):
    from kv_patches.verify.harness.engine import Setup, make_config

    model = make_config(Setup()).model_config
    settings = {
        "stage_id": 1,
        "model_arch": "Qwen3TTSCode2Wav",
        "model_stage": "code2wav",
        "stage_connector_config": {"extra": {added_fields.STANDALONE: {"incoming": True, "outgoing": True}}},
    }
    for name, value in settings.items():
        monkeypatch.setitem(vars(model), name, value)
    return Engine(request.param)


def test_only_a_request_with_a_handle_waits_and_the_worker_is_told_its_sender(engine):
    engine.add_by_handle("waits")
    engine.add("inline")
    assert list(engine.step()) == ["inline"]
    assert [(each.request_id, each.sender) for each in engine.last.pending_input_registrations] == [
        ("waits", HANDLE)
    ]
    engine.step(waits=[1, 2])
    assert engine.step()["waits"].finished
    assert engine.remembered() == []


def test_only_a_request_that_sends_ends_with_the_workers_address(engine):
    engine.add("sends", **{added_fields.SENDS: True})
    engine.add("text")
    outputs = engine.step()
    address = {"source_host": "127.0.0.1", "source_port": 25200, "remote_request_id": "sends"}
    assert (outputs["sends"].kv_transfer_params, outputs["text"].kv_transfer_params) == (address, None)


def test_a_kv_connectors_parameters_come_first(engine, monkeypatch):
    monkeypatch.setattr(engine.scheduler, "_connector_finished", lambda _: (False, {"theirs": 1}))
    engine.add("sends", **{added_fields.SENDS: True})
    assert engine.step()["sends"].kv_transfer_params == {"theirs": 1}


def test_a_request_that_times_out_is_answered(engine):
    engine.add_by_handle("late")
    engine.step()
    engine.scheduler.input_coordinator._waiting_since["late"] = time.monotonic() - 1e6
    output = engine.step()["late"]
    assert (str(output.finish_reason), output.stop_reason) == ("error", reasons.NO_PAYLOAD)
    engine.step()
    assert engine.remembered() == []


def test_nothing_is_kept_for_a_request_aborted_as_its_payload_comes(engine):
    engine.add_by_handle("gone")
    engine.step(gone=[1])
    engine.driver.abort("gone")
    engine.step()
    assert engine.remembered() == []


@pytest.mark.parametrize("engine", ["generation"], indirect=True)
def test_a_payload_that_is_too_long_never_reaches_the_runner(engine):
    engine.add_by_handle("long")
    engine.add_by_handle("fits")
    engine.step(long=[1] * 5, fits=[1] * 4)
    assert engine.step()["long"].stop_reason == reasons.PAYLOAD_TOO_LONG
    assert engine.last.num_scheduled_tokens == {"fits": 4}
