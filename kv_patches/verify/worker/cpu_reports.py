from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator

from kv_patches.verify import Fault
from kv_patches.verify.harness.reports import stages

CPUWorker = stages.cpu_worker_class()


def reproduce() -> str:
    outputs = []
    for rank in range(2):
        runner = stages.V1Runner(last=True)
        runner.news = stages.report(finished_sending={"a"}, finished_recving=None)
        outputs.append(stages.execute(stages.make_worker(CPUWorker, runner, driver=rank == 0)))
    try:
        merged = KVOutputAggregator(2).aggregate(outputs)
    except AttributeError as error:
        raise Fault(f"with TP 2, the first step killed the engine: {error!r}") from error
    if stages.report_of(merged).finished_sending != {"a"}:
        raise Fault("both ranks reported a save, and it did not finish")
    return "with TP 2, both ranks' reports of a save reached the scheduler"
