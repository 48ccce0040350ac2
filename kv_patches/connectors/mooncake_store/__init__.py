"""vLLM's `MooncakeStoreConnector`."""

from kv_patches.connectors.mooncake_store import failures, saves, steps
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (steps.PATCH, saves.PATCH, failures.PATCH)
