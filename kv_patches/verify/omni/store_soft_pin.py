"""A store connector is created with the installed Mooncake's `ReplicateConfig`, and a scripted store."""

from vllm_omni.distributed.omni_connectors.connectors import mooncake_store_connector as store_module

from kv_patches.verify import Fault, NotApplicable
from kv_patches.verify.harness.omni_connectors import Rig


def reproduce() -> str:
    if store_module.ReplicateConfig is None:
        raise NotApplicable("Mooncake is not installed")
    with Rig() as rig:
        try:
            rig.store()
        except AttributeError as error:
            raise Fault(f"the connector could not be created: {error}") from None
    return "the connector was created"
