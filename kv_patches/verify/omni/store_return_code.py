"""A scripted store refuses a put with Mooncake's code for "no space"."""

from types import SimpleNamespace
from unittest import mock

from vllm_omni.distributed.omni_connectors.connectors import mooncake_store_connector as store_module

from kv_patches.verify import Fault
from kv_patches.verify.harness.omni_connectors import EDGE, Rig


def reproduce() -> str:
    with Rig() as rig, mock.patch.object(store_module, "ReplicateConfig", SimpleNamespace):
        connector = rig.store()
        connector.store.result = -200
        stored, _, _ = connector.put(*EDGE, "key", {"chunk": 0})
        if stored:
            raise Fault("the store returned -200, and put reported success")
    return "the refused put was reported as a failure"
