from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT as EMPTY

from kv_patches.verify import Fault
from kv_patches.verify.harness.reports.stages import output


def reproduce() -> str:
    aggregator = KVOutputAggregator(2)

    def finished(*outputs: object) -> set[str]:
        return aggregator.aggregate(list(outputs)).kv_connector_output.finished_recving or set()

    for _ in range(2):
        if finished(output(finished_recving={"a"}), EMPTY):
            raise Fault(
                "rank 0 reported a load twice, and the request resumed while rank 1 was still loading"
            )
    if finished(EMPTY, output(finished_recving={"a"})) != {"a"}:
        raise Fault("both ranks reported a load, and it did not finish")
    if EMPTY.kv_connector_output is not None:
        raise Fault("a step's report was left in the shared empty output, where later steps find it again")
    return "a load that one rank reported twice finished only when the other rank had reported it too"
