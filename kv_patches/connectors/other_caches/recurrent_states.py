"""Symptom: a Mamba or GDN model with prefix caching gives wrong tokens after a hit in a KV cache.

Cause: with `--mamba-cache-mode align`, the runner copies a request's state into the step's block before the
step's loads start. A synchronous load then fills the block that has already been copied.

Rule: such a hit is computed, unless the request ends in the hit's last block, which needs no copy.
UCM loads into the step's own block, as MoRIIO does after the copy from 0.35, and vllm-ascend orders the copy
itself, so those keep their hits. So does `DecodeBenchConnector`, whose KV is made up.
"""

from kv_patches.connectors.moriio.releases import READS_AFTER_STATE_COPY
from kv_patches.engine.children import is_kind
from kv_patches.engine.protocols import Offer, Request, Scheduler
from kv_patches.runtime import VLLM, Inner, Patch, activity, defines
from kv_patches.runtime.build import Build
from kv_patches.transfer import cache_hits
from kv_patches.transfer.releases import ASSERTS_NO_ALIGNED_HITS

NAME = "worker.sync-mamba-loads"


class SyncHits:
    def __init__(self, scheduler: Scheduler) -> None:
        activity.mark(NAME)
        self._size = scheduler.vllm_config.cache_config.block_size

    def match(self, match: Inner[Offer], request: Request, num_computed_tokens: int) -> Offer:
        tokens, is_async = match(request, num_computed_tokens)
        if not tokens or is_async:
            return tokens, is_async
        is_copied = (num_computed_tokens + tokens - 1) // self._size < (request.num_tokens - 1) // self._size
        return cache_hits.decline(request, tokens) if is_copied else (tokens, is_async)


def sync_hits(connector: object, scheduler: Scheduler) -> SyncHits | None:
    is_safe = is_kind(connector, "UCM", "DecodeBench") or (
        is_kind(connector, "MoRIIO") and READS_AFTER_STATE_COPY.holds(Build.installed())
    )
    return SyncHits(scheduler) if vars(scheduler)["need_mamba_block_aligned_split"] and not is_safe else None


PATCH = Patch(
    name=NAME,
    symptom="A hybrid model with prefix caching gives wrong tokens after a synchronous load",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.23"),
    not_needed={
        "its scheduler takes no load for such a model": ASSERTS_NO_ALIGNED_HITS,
        "vllm-ascend's runners order that copy themselves": defines("vllm_ascend.platform"),
    },
    active_if=activity.when_marked,
)
