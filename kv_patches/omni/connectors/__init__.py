"""The connectors that carry tensors between vllm-omni's stages."""

from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = ()
