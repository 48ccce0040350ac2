"""The check of a hand-off, which the connectors share, and each connector's terms for it.

Those of vLLM's Mooncake connector and of the layerwise one are the `parameters.py` of their own folders.
"""

from kv_patches.connectors.handoff import ascend, nixl, pause, stand_ins, window
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (nixl.PATCH, ascend.PATCH, pause.PATCH, window.PATCH, stand_ins.PATCH)
