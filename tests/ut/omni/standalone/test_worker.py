"""vllm-omni's runner mixin and Mooncake connector, over ZMQ on loopback. The transfer engine is scripted."""

import pickle
from types import SimpleNamespace

import pytest

from kv_patches.engine import added_fields
from kv_patches.omni.standalone import outbox, scheduler, signatures

PAYLOAD = {"codes": {"audio": [1, 2, 3]}, "ballast": "x" * 100_000}


@pytest.fixture
def connectors(supported, monkeypatch):
    from kv_patches.verify.harness import omni_connectors

    monkeypatch.setattr(omni_connectors.engine_module, "TransferEngine", omni_connectors.ScriptedEngine)
    return omni_connectors


@pytest.fixture
def runner_of(connectors, monkeypatch):
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner
    from vllm_omni.worker.gpu_model_runner import OmniGPUModelRunner
    from vllm_omni.worker.omni_connector_model_runner_mixin import OmniConnectorModelRunnerMixin

    class Runner(OmniGPUModelRunner, OmniConnectorModelRunnerMixin):
        pass

    # vLLM's own part of a runner allocates on the device.
    monkeypatch.setattr(
        GPUModelRunner, "__init__", lambda self, config: setattr(self, "model_config", config)
    )
    runners = []

    def spec(role):
        return {
            "name": "MooncakeTransferEngineConnector",
            "extra": connectors.engine_config(role, 256 * 1024),
        }

    def runner_of(stage_id):
        edges = {"incoming": spec("receiver") if stage_id else None, "outgoing": spec("sender")}
        config = SimpleNamespace(
            stage_id=stage_id, stage_connector_config={"extra": {added_fields.STANDALONE: edges}}
        )
        runner = Runner(config)
        runner.init_omni_connectors(config)
        runners.append(runner)
        return runner

    yield runner_of
    for closing in [connectors.in_thread(runner.shutdown_omni_connectors) for runner in runners]:
        closing.join(5)


def finish(runner, request_id, sends=True, key="sender's key"):
    """Returns the handle that the scheduler would give."""
    request = SimpleNamespace(
        sampling_params=SimpleNamespace(extra_args={added_fields.SENDS: sends, added_fields.SIGNING_KEY: key})
    )
    runner.accumulate_full_payload_output(request_id, PAYLOAD, request)
    host, port = pickle.loads(pickle.dumps(runner.get_omni_connector_output())).sender
    runner.cleanup_finished_request(request_id)
    return {"source_host": host, "source_port": port, "remote_request_id": request_id}


def register(runner, request_id, handle):
    from vllm_omni.core.sched.output import OmniChunkRecvHandle

    registration = OmniChunkRecvHandle(request_id, request_id)
    registration.sender = handle
    runner.register_chunk_recv(pickle.loads(pickle.dumps(registration)))


def remembered(runner):
    """Every table of the runner that is not empty."""
    return {name for name, value in vars(runner).items() if isinstance(value, dict | set) and value} - {
        "_kv_patches"
    }


def test_a_middle_stage_receives_under_its_senders_id_and_sends_under_its_own(connectors, runner_of):
    first, middle, last = runner_of(0), runner_of(1), runner_of(2)
    register(middle, "own", finish(first, "upstream_0_0"))
    assert connectors.eventually(lambda: middle.recv_full_payload_inputs(None) == {"own": PAYLOAD})
    register(last, "final", finish(middle, "own"))
    assert connectors.eventually(lambda: last.recv_full_payload_inputs(None) == {"final": PAYLOAD})
    assert connectors.eventually(lambda: not remembered(first) | remembered(middle))


def test_nothing_is_kept_for_a_request_that_ends_while_its_payload_is_on_the_way(connectors, runner_of):
    sender, receiver = runner_of(0), runner_of(1)
    engine = sender.connector.outgoing.engine
    engine.may_write.clear()
    register(receiver, "gone", finish(sender, "a"))
    assert engine.writing.wait(10)
    receiver.cleanup_finished_request("gone")
    engine.may_write.set()
    # The same thread fetches this one, after the first.
    register(receiver, "next", finish(sender, "b"))
    assert connectors.eventually(lambda: receiver.recv_full_payload_inputs(None))
    receiver.cleanup_finished_request("next")
    assert remembered(receiver) == set()
    assert connectors.pool_in_use(receiver.connector.incoming) == 0


@pytest.mark.parametrize(
    ("senders_key", "signers_key", "altered"),
    [("a", "a", False), ("a", "a client's guess", True), (None, "a", False)],
    ids=["genuine", "forged", "from a sender that signs nothing"],
)
def test_a_signature_is_checked_against_the_payload(connectors, runner_of, senders_key, signers_key, altered):
    sender, receiver = runner_of(0), runner_of(1)
    digest = signatures.digest({"prompt": [[0, 5]]})
    signature = signatures.sign(signatures.secret_for(signers_key, "upstream_0_0"), digest)
    handle = finish(sender, "upstream", key=senders_key) | {"signature": signature, "digest": digest}
    register(receiver, "own", handle)
    assert connectors.eventually(lambda: receiver.recv_full_payload_inputs(None) == {"own": PAYLOAD})
    report = receiver.get_omni_connector_output()
    assert report.stage_recv_req_ids == {"own"}
    assert (scheduler.HANDLE_ALTERED in report.request_metadata.get("own", ())) == altered


def held(runner):
    return {key.partition("_")[0] for key in runner.connector.outgoing._local_buffers}


def test_only_a_request_whose_handle_was_given_out_leaves_a_payload(connectors, runner_of):
    from vllm.v1.worker.worker_base import WorkerBase

    runner = runner_of(0)

    def discard(request_id):
        getattr(WorkerBase, added_fields.WITHDRAW_PAYLOAD)(SimpleNamespace(model_runner=runner), request_id)

    finish(runner, "text", sends=False)
    discard("early")
    finish(runner, "early")
    finish(runner, "late")
    assert connectors.eventually(lambda: held(runner) == {"late"})
    discard("late")
    assert connectors.pool_in_use(runner.connector.outgoing) == 0


def test_a_full_pool_gives_up_only_payloads_that_have_had_their_time(connectors, runner_of, monkeypatch):
    runner = runner_of(0)
    box = runner.connector.outbox
    for name in "ab":
        box.put(name, PAYLOAD)
    waiting = connectors.in_thread(lambda: box.put("c", PAYLOAD))
    waiting.join(0.3)
    assert held(runner) == {"a@0", "b@0"}
    monkeypatch.setattr(outbox, "GRACE_S", 0.1)
    waiting.join(10)
    assert held(runner) == {"c@0"}
