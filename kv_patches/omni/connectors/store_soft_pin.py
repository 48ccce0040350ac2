"""The store connector starts on Mooncake 0.3.13.

Symptom: creating a `MooncakeStoreConnector` raises AttributeError.
Cause: Mooncake replaced `ReplicateConfig.with_soft_pin` with `soft_pin_action`.
Rule: the old attribute sets the new one, so payloads are still pinned. An older Mooncake is left alone.
"""

from types import ModuleType

from kv_patches.omni.connectors.places import STORE
from kv_patches.runtime import OMNI, Hook, Patch, mentions


def _apply(module: ModuleType) -> None:
    config = module.ReplicateConfig
    if config is None or hasattr(config, "with_soft_pin"):
        return
    from mooncake.store import SoftPinAction

    def pin(self: object, wanted: bool) -> None:
        config.soft_pin_action.fset(self, SoftPinAction.ENABLE if wanted else SoftPinAction.PRESERVE)

    # A subclass, so that other users of Mooncake in this process still see which version they have.
    with_soft_pin = property(lambda self: self.soft_pin_action == SoftPinAction.ENABLE, pin)
    vars(module)["ReplicateConfig"] = type(config)(
        config.__name__, (config,), {"with_soft_pin": with_soft_pin}
    )


PATCH = Patch(
    name="omni.store-soft-pin",
    symptom="MooncakeStoreConnector cannot be created on Mooncake 0.3.13",
    upstream=(),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={"the store connector sets soft_pin_action itself": mentions(STORE, "soft_pin_action")},
    hooks=(Hook(STORE, _apply, seams=("ReplicateConfig", "MooncakeStoreConnector.pin")),),
    messages=("'mooncake.store.ReplicateConfig' object has no attribute 'with_soft_pin'",),
)
