"""vLLM's `MooncakeConnector`."""

from kv_patches.connectors.mooncake import (
    failures,
    layouts,
    mamba_prompts,
    pairing,
    parameters,
    pulls,
    startup,
)
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (
    failures.PATCH,
    parameters.PATCH,
    pulls.PATCH,
    layouts.PATCH,
    mamba_prompts.PATCH,
    startup.PATCH,
    pairing.PATCH,
)
