from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.v1.worker.gpu_worker import Worker

from kv_patches.verify import Fault
from kv_patches.verify.harness.reports import stages


def reproduce() -> str:
    outputs = []
    for last in (False, True):
        runner = stages.pooling_runner(last)
        runner.news = stages.report(finished_sending={"a"})
        outputs.append(stages.execute(stages.make_worker(Worker, runner)))
    try:
        merged = KVOutputAggregator(2).aggregate(outputs, output_rank=1)
    except AssertionError as error:
        raise Fault("with PP 2, a pooling model's first batch killed the engine") from error
    if merged.kv_connector_output.finished_sending != {"a"}:
        raise Fault("with PP 2, the first stage's report was lost, so a save never finished")
    return "with PP 2, both stages of a pooling model reported their save"
