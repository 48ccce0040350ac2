"""One vllm-omni stage as a server of its own."""

from kv_patches.omni.standalone import patch
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (patch.PATCH,)
