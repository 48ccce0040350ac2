import importlib
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector import factory

from kv_patches.connectors.ascend_mooncake.releases import MODULE
from kv_patches.verify import Fault, NotApplicable
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.dcp import servers
from kv_patches.verify.harness.dcp.copy_engine import CopyEngine
from kv_patches.verify.harness.driver import Driver

connector = importlib.import_module(MODULE)
if not hasattr(connector.MooncakeConnectorScheduler, "_truncate_request_for_prefill"):
    raise NotApplicable("this release's MooncakeConnectorV1 cuts no prompt")


def reproduce() -> str:
    """The cache has attention layers alone, since the fault needs only the connector's cut and a hit."""
    transfer = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer"}
    known = {"MooncakeConnectorV1": lambda: connector.MooncakeConnector}
    with servers.scripted_host(CopyEngine()), mock.patch.dict(factory.KVConnectorFactory._registry, known):
        prefill = Driver(engine.Setup(async_scheduling=False, prefix_caching=True, transfer=transfer))
    prefill.scheduler.connector.connector_scheduler.need_truncate = True
    for name in ("first", "second"):
        sampling = {"extra_args": {"kv_transfer_params": {"do_remote_decode": True}}}
        request = prefill.add_request(name, range(10, 19), sampling=sampling)
        try:
            prefill.run_steps()
        except AssertionError:
            raise Fault("a prompt came a second time, and the prefill engine died at an assertion") from None
        if not request.is_finished() or request.num_prompt_tokens != 8:
            raise Fault(f"the {name} request was not computed without its last token")
    return "a prompt of two blocks and one token was handed off twice"
