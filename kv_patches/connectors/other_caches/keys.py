"""What the keys of each cache but LMCache leave out, for `worker.cache-keys`."""

import sys

from kv_patches.connectors.lmcache.keys import NAME
from kv_patches.engine.children import is_kind
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import activity
from kv_patches.transfer.cache_keys import CacheKeys, OnlyTokenIds


def own_keys(connector: object, scheduler: Scheduler) -> CacheKeys | None:
    if is_kind(connector, "MooncakeStoreConnector", "AscendStoreConnector"):
        return OnlyTokenIds(scheduler, has_salt=True, has_media=True)
    if not is_kind(connector, "HF3FSKVConnector", "ExampleConnector", "FlexKVConnector", "UCM"):
        return None
    activity.mark(NAME)
    # UCM's later versions add vLLM's own extra keys to the token ids, in this module.
    has_both = is_kind(connector, "UCM") and "ucm.integration.vllm.request_hasher" in sys.modules
    return CacheKeys(
        scheduler,
        has_salt=has_both or is_kind(connector, "FlexKVConnector"),
        has_media=has_both or is_kind(connector, "ExampleConnector"),
    )
