"""What the package wraps of the caches that have no patch of their own."""

from kv_patches.connectors.lmcache.keys import PATCH
from kv_patches.engine.children import is_kind
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import activity
from kv_patches.transfer import cache_keys


def _own_keys(connector: object, scheduler: Scheduler) -> cache_keys.CacheKeys | None:
    if not is_kind(connector, "HF3FSKVConnector", "ExampleConnector"):
        return None
    activity.mark(PATCH.name)
    return cache_keys.CacheKeys(scheduler, has_salt=False, has_media=is_kind(connector, "ExampleConnector"))


ROWS = cache_keys.rows(_own_keys, PATCH)
