"""vllm-ascend's `MooncakeLayerwiseConnector`, whose prefill server writes to the decode server's blocks."""

from kv_patches.connectors.ascend_layerwise import failures
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (failures.PATCH,)
