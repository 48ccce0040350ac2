"""Block and port mapping under decode context parallelism."""

from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = ()
