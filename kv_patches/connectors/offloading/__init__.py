"""vLLM's `OffloadingConnector`, which `--kv-offloading-size` turns on."""

from kv_patches.connectors.offloading import failures, loads, saves
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (saves.PATCH, loads.PATCH, failures.PATCH)
