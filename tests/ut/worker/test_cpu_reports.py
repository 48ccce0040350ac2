import pytest

pytest.importorskip("vllm")

from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT as EMPTY

from kv_patches.verify.harness.reports import stages

pytestmark = pytest.mark.patch("worker.cpu-reports")


def ranks(pp, tp, connector=True):
    worker_class = stages.cpu_worker_class()
    return [
        stages.make_worker(worker_class, stages.V1Runner(last=stage == pp - 1), column == 0, connector)
        for stage in range(pp)
        for column in range(tp)
    ]


@pytest.mark.parametrize(("pp", "tp", "tokens"), [(1, 2, 0), (1, 2, 1), (2, 1, 1), (2, 2, 1)])
def test_a_transfer_finishes_when_the_last_rank_has_reported(pp, tp, tokens):
    workers, aggregator, pristine = ranks(pp, tp), KVOutputAggregator(pp * tp), dict(vars(EMPTY))
    for reporter in workers:
        reporter.model_runner.news = stages.report(finished_sending={"a"}, finished_recving={"b"})
        outputs = [stages.execute(worker, tokens) for worker in workers]
        merged = aggregator.aggregate(outputs, output_rank=(pp - 1) * tp)
        report = stages.report_of(merged)
        expected = ({"a"}, {"b"}) if reporter is workers[-1] else (None, None)
        assert (report.finished_sending, report.finished_recving) == expected
        assert merged.req_ids == ["sampled"] * tokens
        assert vars(EMPTY) == pristine


def test_without_a_connector_only_the_last_driver_answers():
    outputs = [stages.execute(worker) for worker in ranks(2, 2, connector=False)]
    assert [each is not None for each in outputs] == [False, False, True, False]
