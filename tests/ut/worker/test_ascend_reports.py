import importlib

import pytest

pytest.importorskip("vllm_ascend")

from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT as EMPTY

from kv_patches.verify.harness.reports import stages


@pytest.fixture
def worker_class():
    """Its import patches vLLM's own runners for good, so it must come after the tests that run those."""
    return importlib.import_module("vllm_ascend.worker.worker").NPUWorker


@pytest.mark.parametrize(
    "fields", [{"invalid_block_ids": {3}}, {"kv_connector_stats": "stats"}, {"finished_sending": {"a"}}]
)
def test_an_early_stage_returns_whatever_its_report_holds(fields, worker_class):
    runner = stages.pooling_runner(last=False)
    runner.news = stages.report(**fields)
    worker = stages.make_worker(worker_class, runner)
    assert stages.execute(worker).kv_connector_output == stages.report(**fields)
    assert EMPTY.kv_connector_output is None
    assert worker.model_runner is runner


def test_without_a_connector_an_early_stage_returns_nothing(worker_class):
    runner = stages.pooling_runner(last=False)
    runner.news = None
    assert stages.execute(stages.make_worker(worker_class, runner, connector=False)) is None
