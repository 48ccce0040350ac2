from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator

from kv_patches.verify import Fault
from kv_patches.verify.harness.reports import stages
from kv_patches.verify.harness.reports.ray_graph import Graph


def reproduce() -> str:
    graph, aggregator = Graph(pp=2, tp=2), KVOutputAggregator(4)
    for tokens, request_id in enumerate(("in an idle step", "in a busy step")):
        for runner in graph.runners:
            runner.news = stages.report(finished_recving={request_id})
        if aggregator.aggregate(graph.execute(tokens)).kv_connector_output.finished_recving != {request_id}:
            raise Fault(f"with PP 2, all ranks reported a load {request_id}, and the request waited for ever")
    return "with PP 2, a load finished on the reports of both stages"
