"""vLLM's `MooncakeStoreConnector`."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kv_patches.connectors.mooncake_store.releases import NAME
from kv_patches.verify import NotApplicable
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.stores.simulation import StoreSimulation

IS_REGISTERED = NAME in KVConnectorFactory._registry


class MooncakeStoreSimulation(StoreSimulation):
    def connector(self, setup: engine.Setup) -> dict[str, Any]:
        if not IS_REGISTERED:
            raise NotApplicable(f"this build has no {NAME}")
        # On a busy host, a lookup that is late would change the schedule.
        extra = {"lookup_timeout_s": 60, **dict(self.options.extra)}
        return {"kv_connector": NAME, "kv_connector_extra_config": extra}
