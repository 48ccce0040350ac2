"""Symptom: a request is answered from the KV of another adapter, image, prompt embedding or salt.

Cause: LMCache makes its keys from token ids, as some other caches do, and those do not say all that
decides the KV.

Rule: such a request gets keys of its own, as `transfer/cache_keys.py` says.
"""

from kv_patches.connectors.lmcache import releases
from kv_patches.engine.addresses import links
from kv_patches.engine.children import is_kind
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import VLLM, Patch, activity
from kv_patches.transfer.cache_keys import CacheKeys

NAME = "worker.cache-keys"


def own_keys(connector: object, scheduler: Scheduler) -> CacheKeys | None:
    # With blending, LMCache runs the model on the ids that it is shown.
    if not is_kind(connector, "LMCacheMPConnector", "LMCacheConnectorV1") or releases.blends(connector):
        return None
    activity.mark(NAME)
    return CacheKeys(scheduler, *releases.what_keys_hold(connector))


PATCH = Patch(
    name=NAME,
    symptom="With LMCache or HF3FS, a request gets the KV of another adapter, image or salt",
    upstream=links("issues", 44250),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    active_if=activity.when_marked,
)
