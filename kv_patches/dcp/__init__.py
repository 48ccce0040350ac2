"""Block and port mapping under decode context parallelism."""

from kv_patches.dcp import block_mapping, mooncake_pairing, short_recompute, tp_mapping
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (
    block_mapping.PATCH,
    tp_mapping.PATCH,
    short_recompute.PATCH,
    mooncake_pairing.PATCH,
)
