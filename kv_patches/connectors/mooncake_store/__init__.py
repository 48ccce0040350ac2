"""vLLM's `MooncakeStoreConnector`."""

from kv_patches.connectors.mooncake_store import saves
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (saves.PATCH,)
