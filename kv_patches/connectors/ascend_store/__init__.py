"""vllm-ascend's `AscendStoreConnector`."""

from kv_patches.connectors.ascend_store import failures, layerwise, loads, saves, steps
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (steps.PATCH, saves.PATCH, loads.PATCH, failures.PATCH, layerwise.PATCH)
