"""One vllm-omni stage as a server of its own."""

from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = ()
