"""Whether the decode server pulled a prompt's KV. One that computes it instead gives the right answer too.

Other traffic moves the same counters, but only ever upwards. So a counter that rose by less than the
prompt proves where the prompt did not come from. vLLM counts a load when it starts, even if it then fails.
"""

from enum import Enum

from kv_patches.cli.pairs.client import MetricsPage

_LOADED = "vllm:external_prefix_cache_hits_total"
_NEEDED = "vllm:external_prefix_cache_queries_total"
_BY_SOURCE = "vllm:prompt_tokens_by_source_total"
_FAILURES = (
    "kv_patches_failed_loads_total",
    "kv_patches_unusable_pulls_total",
    "vllm:nixl_num_failed_transfers_total",
)


class PullEvidence(str, Enum):
    CONFIRMED = "confirmed"
    LIKELY = "likely"
    """Enough was loaded, but other requests both loaded and computed as much meanwhile."""
    FAILED = "failed"
    """A load failed meanwhile."""
    NOT_PULLED = "not pulled"
    UNKNOWN = "unknown"
    """The server shows no counters, and the request's cached tokens do not prove a pull."""


def evidence(before: MetricsPage, after: MetricsPage, cached_tokens: int | None, least: int) -> PullEvidence:
    """A pull loads at least `least` tokens of the prompt."""

    def rise(name: str, **labels: str) -> float:
        return after.total(name, **labels) - before.total(name, **labels)

    if any(rise(name) > 0 for name in _FAILURES):
        return PullEvidence.FAILED
    # Too few prove nothing: from vLLM 0.31 they are the prefill server's.
    if (cached_tokens or 0) >= least:
        return PullEvidence.CONFIRMED
    if not after.samples(_LOADED):
        return PullEvidence.UNKNOWN
    if rise(_LOADED) < least:
        return PullEvidence.NOT_PULLED
    if after.samples(_BY_SOURCE):
        is_proof = rise(_BY_SOURCE, source="local_compute") <= least
    else:
        is_proof = rise(_NEEDED) - rise(_LOADED) <= least
    return PullEvidence.CONFIRMED if is_proof else PullEvidence.LIKELY


def has_loaded(page: MetricsPage) -> bool:
    return page.total(_LOADED) > 0
