"""vllm-ascend's `MooncakeConnectorV1`, and the decode server's first step on the KV that it has loaded."""

from kv_patches.connectors.ascend_mooncake import (
    block_mapping,
    leases,
    mamba_prompts,
    short_recompute,
    tp_mapping,
)
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (
    block_mapping.PATCH,
    tp_mapping.PATCH,
    short_recompute.PATCH,
    leases.PATCH,
    mamba_prompts.PATCH,
)
