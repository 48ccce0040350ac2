"""The hits that no cache may offer, whichever connector has them.

1. None to a request that must compute its whole prompt, as for prompt logprobs.
2. Up to vLLM 0.22, none with `--mamba-cache-mode align`. The scheduler asserts that there are none.
"""

from collections.abc import Callable

from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.runtime import VLLM, Hook, Intervention, Patch, Row, Sign, Target, release, wrap
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler import releases
from kv_patches.scheduler.waiting import Offer
from kv_patches.transfer import saves, targets

DECLINED = Intervention(
    "declined_loads", "Hits in a cache that were computed, since their load would go wrong"
)

SEAMS = (f"{releases.REQUEST}.skip_reading_prefix_cache | {releases.REQUEST}.skip_reading_external_kv",)


def computes_whole_prompt(request: Request) -> bool:
    name = "skip_reading_external_kv"  # from 0.34
    return bool(getattr(request, name if hasattr(request, name) else "skip_reading_prefix_cache"))


def decline(request: Request, tokens: int) -> Offer:
    DECLINED.record("request %r computes %d tokens that a cache has", request.request_id, tokens)
    return 0, False


def _offer_nothing(match: Callable[[Request], Offer], request: Request) -> Offer:
    offer = match(request)
    return decline(request, offer[0]) if offer[0] else offer


def _start(scheduler: Scheduler, connector: object) -> None:
    if vars(scheduler)["need_mamba_block_aligned_split"]:
        wrap(connector, "get_num_new_matched_tokens", _offer_nothing)


def recurrent_states_hook(connector: str, when: Sign = ALWAYS) -> Hook:
    """Before 0.23, declines the loads of a model with recurrent states. `connector` is "module:Name"."""
    seams = (
        "Scheduler.need_mamba_block_aligned_split",
        f"{connector}.get_num_new_matched_tokens(request, ...)",
    )
    return saves.scheduler_hook(connector, _start, seams, when & release(VLLM, "<0.23"))


class _NoHits:
    def match(self, match: Callable[[Request], Offer], request: Request) -> Offer:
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
        uses=[f"{releases.SCHEDULER}.need_mamba_block_aligned_split"],
        when=when & release(VLLM, "<0.23"),
    )
