"""vllm-ascend's `AscendStoreConnector`."""

from kv_patches.connectors.ascend_store import loads
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (loads.PATCH,)
