"""The store connector starts on Mooncake 0.3.13.

Symptom: creating a `MooncakeStoreConnector` raises AttributeError.
Cause: Mooncake replaced `ReplicateConfig.with_soft_pin` with `soft_pin_action`.
Rule: the old attribute sets the new one, so payloads are still pinned. Any other Mooncake is left alone.
"""

from types import ModuleType
from typing import Any, Protocol

from kv_patches.omni.connectors.engine_names import STORE, STORE_CONNECTOR
from kv_patches.runtime import OMNI, Hook, Patch, Side, mentions


class _ReplicateConfig(Protocol):
    soft_pin_action: Any


def _is_pinned(config: _ReplicateConfig) -> bool:
    return config.soft_pin_action == type(config.soft_pin_action).ENABLE


def _pin(config: _ReplicateConfig, wanted: bool) -> None:
    actions = type(config.soft_pin_action)
    config.soft_pin_action = actions.ENABLE if wanted else actions.PRESERVE


def _apply(module: ModuleType) -> None:
    # Every vllm-omni server imports the module, so nothing here may fail on a Mooncake that differs.
    config = module.ReplicateConfig
    if hasattr(config, "with_soft_pin") or not hasattr(config, "soft_pin_action"):
        return
    # A subclass, so that other users of Mooncake in this process still see which version they have.
    added = {"with_soft_pin": property(_is_pinned, _pin)}
    vars(module)["ReplicateConfig"] = type(config)(config.__name__, (config,), added)


PATCH = Patch(
    name="omni.store-soft-pin",
    symptom="MooncakeStoreConnector cannot be created on Mooncake 0.3.13",
    upstream=(),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={"the store connector sets soft_pin_action itself": mentions(STORE, "soft_pin_action")},
    hooks=(Hook(STORE, _apply, seams=("ReplicateConfig", f"{STORE_CONNECTOR}.pin")),),
    messages=("'mooncake.store.ReplicateConfig' object has no attribute 'with_soft_pin'",),
    connector=STORE_CONNECTOR,
    cause="Mooncake 0.3.13 replaced ReplicateConfig.with_soft_pin with soft_pin_action",
    side=Side.BOTH,
)
