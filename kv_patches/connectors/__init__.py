"""One folder for each of the engines' KV connectors, and beside them what they share."""

from kv_patches.connectors import (
    ascend_hybrid,
    ascend_layerwise,
    ascend_mooncake,
    ascend_store,
    handoff,
    lmcache,
    mooncake,
    mooncake_store,
    multi,
    nixl,
    offloading,
    simple_offload,
)
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (
    *multi.PATCHES,
    *handoff.PATCHES,
    *mooncake.PATCHES,
    *mooncake_store.PATCHES,
    *offloading.PATCHES,
    *simple_offload.PATCHES,
    *lmcache.PATCHES,
    *nixl.PATCHES,
    *ascend_hybrid.PATCHES,
    *ascend_layerwise.PATCHES,
    *ascend_mooncake.PATCHES,
    *ascend_store.PATCHES,
)
