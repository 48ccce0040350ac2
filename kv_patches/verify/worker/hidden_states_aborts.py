from types import SimpleNamespace
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kv_patches.verify import Fault
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.driver import Driver


def reproduce() -> str:
    create = KVConnectorFactory.create_connector

    def create_with_drafter(config: object, *args: object, **kwargs: object) -> object:
        drafter = SimpleNamespace(draft_model_config=vars(config)["model_config"], num_speculative_tokens=1)
        return create(engine.changed(config, speculative_config=drafter), *args, **kwargs)

    transfer = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
    with mock.patch.object(KVConnectorFactory, "create_connector", create_with_drafter):
        server = Driver(engine.Setup(transfer=transfer))
    server.add_request("queued", range(10))
    try:
        server.abort("queued")
    except KeyError as error:
        raise Fault("the engine died when a queued request was aborted") from error
    # The connector is one class for both halves, so this is what a worker would report.
    saved, _ = server.scheduler.connector.get_finished({"queued"})
    server.run_steps(finished_sending=saved)
    if not server.is_idle:
        raise Fault("an aborted request stayed in the scheduler")
    return "a queued request was aborted, and the engine went on"
