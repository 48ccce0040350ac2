import pytest

pytest.importorskip("vllm_ascend")

from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT as EMPTY
from vllm_ascend.worker.worker import NPUWorker

from kv_patches.verify.harness.reports import stages


@pytest.mark.parametrize(
    "fields", [{"invalid_block_ids": {3}}, {"kv_connector_stats": "stats"}, {"finished_sending": {"a"}}]
)
def test_an_early_stage_returns_whatever_its_report_holds(fields):
    runner = stages.pooling_runner(last=False)
    runner.news = stages.report(**fields)
    worker = stages.make_worker(NPUWorker, runner)
    assert stages.execute(worker).kv_connector_output == stages.report(**fields)
    assert EMPTY.kv_connector_output is None
    assert worker.model_runner is runner


def test_without_a_connector_an_early_stage_returns_nothing():
    runner = stages.pooling_runner(last=False)
    runner.news = None
    assert stages.execute(stages.make_worker(NPUWorker, runner, connector=False)) is None
