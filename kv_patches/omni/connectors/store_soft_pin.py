"""The store connector starts on Mooncake 0.3.13.

Symptom: creating a `MooncakeStoreConnector` raises AttributeError.
Cause: Mooncake replaced `ReplicateConfig.with_soft_pin` with `soft_pin_action`.
Rule: the old attribute sets the new one, so payloads are still pinned. Any other Mooncake is left alone.
"""

from types import ModuleType
from typing import Any

from kv_patches.omni.connectors import releases
from kv_patches.omni.connectors.declaration import STORE, STORE_CONNECTOR, declare
from kv_patches.runtime import Side, mentions


def _pin(config: Any, wanted: bool) -> None:
    actions = type(config.soft_pin_action)
    config.soft_pin_action = actions.ENABLE if wanted else actions.PRESERVE


def add_old_name(module: ModuleType) -> None:
    # Every vllm-omni server imports the module, so nothing here may fail on a Mooncake that differs.
    if not releases.pins_by_action(config := module.ReplicateConfig):
        return
    # A subclass, so that other users of Mooncake in this process still see which version they have.
    added = {"with_soft_pin": property(fset=_pin)}
    vars(module)["ReplicateConfig"] = type(config)(config.__name__, (config,), added)


PATCH = declare(
    name="omni.store-soft-pin",
    symptom="MooncakeStoreConnector cannot be created on Mooncake 0.3.13",
    not_needed={"the store connector sets soft_pin_action itself": mentions(STORE, "soft_pin_action")},
    messages=("'mooncake.store.ReplicateConfig' object has no attribute 'with_soft_pin'",),
    connector=STORE_CONNECTOR,
    cause="Mooncake 0.3.13 replaced ReplicateConfig.with_soft_pin with soft_pin_action",
    side=Side.BOTH,
)
