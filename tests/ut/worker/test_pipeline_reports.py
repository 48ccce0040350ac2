from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.sequence import IntermediateTensors
from vllm.v1.worker.gpu import model_runner as v2
from vllm.v1.worker.gpu_worker import Worker

from kv_patches.verify.harness.reports import stages

pytestmark = pytest.mark.patch("worker.pipeline-reports")
NEWS = stages.report(finished_recving={"a"}, invalid_block_ids={3})
ASKS_EARLY = "kv_connector_output" in v2.ExecuteModelState._fields


def v2_runner(pooling):
    """The real runner of a first stage, with its forward pass scripted."""
    runner = object.__new__(v2.GPUModelRunner)
    runner.last = runner.is_last_pp_rank = False
    runner.is_pooling_model, runner.num_speculative_steps = pooling, 0
    runner.kv_connector = SimpleNamespace(post_forward=lambda finished: NEWS)
    for name in ("eplb", "postprocess", "postprocess_pool", "postprocess_num_computed_tokens"):
        setattr(runner, name, mock.Mock())

    def forward(*_):
        state = {**dict.fromkeys(v2.ExecuteModelState._fields), "input_batch": mock.Mock()}
        if ASKS_EARLY:
            state["kv_connector_output"] = NEWS
        runner.execute_model_state = v2.ExecuteModelState(**state)
        return IntermediateTensors({})

    runner.execute_model = forward
    return runner


def test_a_pooling_stage_on_the_v1_runner_reports_each_step_once():
    runner = stages.V1Runner(last=False, pooling=True)
    runner.news = NEWS
    worker = stages.make_worker(Worker, runner)
    assert stages.execute(worker).kv_connector_output == NEWS
    assert runner.kv_connector_output is None
    assert stages.execute(worker).kv_connector_output.is_empty()


def test_a_pooling_stage_on_the_v2_runner_reports_and_ends_its_step():
    runner = v2_runner(pooling=True)
    assert stages.execute(stages.make_worker(Worker, runner)).kv_connector_output == NEWS
    assert runner.execute_model_state is None


def test_a_stage_that_will_be_asked_to_sample_keeps_its_report_until_then():
    runner = stages.V1Runner(last=False)
    runner.news = NEWS
    assert stages.execute(stages.make_worker(Worker, runner)) is None
    assert runner.kv_connector_output == NEWS


def test_without_a_connector_a_pooling_stage_returns_nothing():
    worker = stages.make_worker(Worker, stages.V1Runner(last=False, pooling=True), connector=False)
    assert stages.execute(worker) is None


@pytest.mark.skipif(not ASKS_EARLY, reason="only the V2 runner of 0.18 drops it")
def test_the_v2_runner_returns_a_stages_report_when_asked_to_sample():
    runner = v2_runner(pooling=False)
    runner.execute_model()
    with mock.patch.object(v2, "pp_receive", return_value=(None, None, None)):
        assert runner.sample_tokens(None).kv_connector_output == NEWS
