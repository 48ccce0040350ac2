"""What the scheduler does with a transfer's blocks, from its start to its end."""

from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = ()
