"""vllm-ascend's `MooncakeHybridConnector`."""

from kv_patches.connectors.ascend_hybrid import failures
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (failures.PATCH,)
