"""vLLM's `MultiConnector`."""

from kv_patches.connectors.multi import count, transfers
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (count.PATCH, transfers.PATCH)
