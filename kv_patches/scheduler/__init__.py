"""What the scheduler does with a step that a preemption overtook."""

from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = ()
