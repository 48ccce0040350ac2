"""The hits that no cache may offer, whichever connector has them.

1. None to a request that must compute its whole prompt, as for prompt logprobs.
2. Up to vLLM 0.22, none with `--mamba-cache-mode align`. The scheduler asserts that there are none.
"""

from kv_patches.engine.addresses import REQUEST, SCHEDULER
from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.runtime import Inner, Intervention, Patch, Row, Sign, Target
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler.waiting import Offer
from kv_patches.transfer import targets
from kv_patches.transfer.releases import ASSERTS_NO_ALIGNED_HITS

DECLINED = Intervention(
    "declined_loads", "Hits in a cache that were computed, since their load would go wrong"
)

SEAMS = (f"{REQUEST}.skip_reading_prefix_cache | {REQUEST}.skip_reading_external_kv",)


def decline(request: Request, tokens: int) -> Offer:
    DECLINED.record("request %r computes %d tokens that a cache has", request.request_id, tokens)
    return 0, False


class _NoHits:
    def match(self, match: Inner[Offer], request: Request) -> Offer:
        offer = match(request)
        return decline(request, offer[0]) if offer[0] else offer


def _no_hits(connector: object, scheduler: Scheduler) -> _NoHits | None:
    return _NoHits() if vars(scheduler)["need_mamba_block_aligned_split"] else None


def recurrent_states_row(connector: Target, *patches: Patch | str, when: Sign = ALWAYS) -> Row:
    """Before 0.23, declines the loads of a model with recurrent states."""
    return targets.in_scheduler(connector).each(
        "get_num_new_matched_tokens(request, ...)",
        _NoHits.match,
        *patches,
        rule=_no_hits,
        uses=[f"{SCHEDULER}.need_mamba_block_aligned_split"],
        when=when & ASSERTS_NO_ALIGNED_HITS,
    )
