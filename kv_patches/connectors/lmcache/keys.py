"""Symptom: a request is answered from the KV of another adapter, image, prompt embedding or salt.

Cause: LMCache makes its keys from token ids, as some other caches do, and those do not say all that
decides the KV. The others use vLLM's block hashes, which leave out less.

Rules:
1. Such a request gets keys of its own, as `transfer/cache_keys.py` and `transfer/block_hashes.py` say.
2. With `enable_blending` it neither loads nor saves. LMCache then runs the model on the ids that it is
   shown, and a passage's key does not depend on the ids before it.
"""

from typing import Any

from kv_patches.connectors.lmcache import releases
from kv_patches.engine.addresses import links
from kv_patches.engine.children import is_kind
from kv_patches.engine.protocols import Offer, Request, Scheduler, SchedulerOutput
from kv_patches.runtime import VLLM, Inner, Patch, activity
from kv_patches.transfer.cache_keys import CacheKeys, never_stored

NAME = "worker.cache-keys"


def own_keys(connector: object, scheduler: Scheduler) -> CacheKeys | None:
    if not is_kind(connector, "LMCacheMPConnector", "LMCacheConnectorV1") or releases.blends(connector):
        return None
    activity.mark(NAME)
    return CacheKeys(scheduler, *releases.what_keys_hold(connector))


class Blending:
    def __init__(self, connector: object, scheduler: Scheduler) -> None:
        self._requests = scheduler.requests
        self._keys = CacheKeys(scheduler, *releases.what_keys_hold(connector))

    def match(self, match: Inner[Offer], request: Request) -> Offer:
        """LMCache asserts that it has looked up a request that resumes, so it is given one to miss."""
        return match(never_stored(request) if self._keys.has_own_keys(request) else request)

    def build(self, build: Inner[Any], scheduler_output: SchedulerOutput) -> object:
        metadata = build(scheduler_output)
        metadata.requests = [
            job for job in metadata.requests if not self._keys.has_own_keys(self._requests[job.req_id])
        ]
        return metadata


def blending(connector: object, scheduler: Scheduler) -> Blending | None:
    return Blending(connector, scheduler) if releases.blends(connector) else None


PATCH = Patch(
    name=NAME,
    symptom="A cache or a store gives a request the KV of another adapter, image or salt",
    upstream=links("issues", 44250),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    active_if=activity.when_marked,
)
