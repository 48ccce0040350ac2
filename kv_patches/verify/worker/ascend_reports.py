from vllm_ascend.worker.worker import NPUWorker

from kv_patches.verify import Fault
from kv_patches.verify.harness.reports import stages


def reproduce() -> str:
    runner = stages.pooling_runner(last=False)
    runner.news = stages.report(invalid_block_ids={3})
    output = stages.execute(stages.make_worker(NPUWorker, runner))
    if output is None or output.kv_connector_output != stages.report(invalid_block_ids={3}):
        raise Fault("a load failed on the first PP stage of a pooling model, and the scheduler was not told")
    return "the first PP stage of a pooling model reported its failed load"
