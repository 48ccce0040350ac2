"""vLLM's `MooncakeConnector`."""

from kv_patches.connectors.mooncake import failures, pairing, parameters, pulls
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (failures.PATCH, parameters.PATCH, pulls.PATCH, pairing.PATCH)
