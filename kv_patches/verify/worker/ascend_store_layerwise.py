from dataclasses import replace
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector import factory

from kv_patches.connectors.ascend_store.releases import TRANSFER
from kv_patches.verify import Fault
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.stores import cases
from kv_patches.verify.harness.stores.ascend import AscendStoreSimulation

_PROMPT, _BLOCKS = cases.TEXT[:18], 5
_LAYERWISE = {
    "kv_connector": "MooncakeLayerwiseConnector",
    "kv_connector_module_path": f"{TRANSFER}.kv_p2p.mooncake_layerwise_connector",
    "kv_role": "kv_consumer",
}


def reproduce() -> str:
    with cases.prepare(AscendStoreSimulation, cases.IN_ORDER, cases.FIRST, extra=cases.ASYNC_LOADS) as store:
        store.run()
        # A decode server's scheduler, whose lookups the simulation's worker answers.
        children = [{**store.connector(store.setup), "kv_role": "kv_both"}, _LAYERWISE]
        transfer = {
            "kv_connector": "AscendMultiConnector",
            "kv_connector_module_path": f"{TRANSFER}.ascend_multi_connector",
            "kv_role": "kv_consumer",
            "kv_connector_extra_config": {"connectors": children},
        }
        # In place of --disable-hybrid-kv-cache-manager, which 0.18's MultiConnector asks for.
        with (
            mock.patch.object(factory, "supports_hma", lambda connector: True),
            mock.patch.object(engine, "make_cache_config", lambda setup: store.scheduler.kv_cache_config),
        ):
            decoder = Driver(replace(store.setup, transfer=transfer))
        # With `do_virtual`, the connector does not call the proxy.
        request = decoder.add_request("a", _PROMPT)
        request.kv_transfer_params = {"do_remote_prefill": True, "do_virtual": True}
        decoder.scheduler.schedule()
        [blocks] = decoder.scheduler.kv_cache_manager.get_block_ids("a")
    if request.kv_transfer_params["do_remote_prefill"]:
        raise RuntimeError("the layerwise connector did not ask for the prompt")
    if len(blocks) < _BLOCKS:
        raise Fault(
            f"the store had a hit, and the prefill server was offered {len(blocks)} blocks for {_BLOCKS}"
        )
    return "the store had a hit, and the prefill server was offered a block for each of the prompt's"
