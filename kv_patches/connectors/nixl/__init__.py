"""vLLM's `NixlConnector`."""

from kv_patches.connectors.nixl import blocks, failures, leases, peers
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (failures.PATCH, leases.PATCH, peers.PATCH, blocks.PATCH)
