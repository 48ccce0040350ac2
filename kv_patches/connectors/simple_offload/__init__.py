"""vLLM's `SimpleCPUOffloadConnector`."""

from kv_patches.connectors.simple_offload import copies
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (copies.PATCH,)
