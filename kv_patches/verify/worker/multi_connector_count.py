from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from kv_patches.verify import Fault
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.peer import PeerConnector
from kv_patches.verify.harness.reports.stages import output


class CountingConnector(PeerConnector):
    def get_finished_count(self) -> int | None:
        return self._kv_transfer_config.get_from_extra_config("finished_count", None)


def multi_connector(*counts: int | None) -> MultiConnector:
    child = {"kv_connector": "CountingConnector", "kv_connector_module_path": __name__, "kv_role": "kv_both"}
    children = [{**child, "kv_connector_extra_config": {"finished_count": count}} for count in counts]
    transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    setup = engine.Setup(transfer={**transfer, "kv_connector_extra_config": {"connectors": children}})
    return MultiConnector(
        engine.make_config(setup), KVConnectorRole.SCHEDULER, engine.make_cache_config(setup)
    )


def reproduce() -> str:
    aggregator = KVOutputAggregator.from_connector(multi_connector(1, 1), world_size=2)
    merged = aggregator.aggregate([output(finished_sending={"a"}), output()])
    if not merged.kv_connector_output.finished_sending:
        raise Fault("the only rank that saves reported its save, and the request kept its blocks for ever")
    return "behind MultiConnector, a save finished on the report of the only rank that saves"
