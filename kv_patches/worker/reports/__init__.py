"""What each rank reports about its transfers, and how the reports are merged."""

from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = ()
