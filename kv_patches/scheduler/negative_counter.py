"""Symptom: the API server exits with "Counters can only be incremented by non-negative amounts".

Cause: it works out where a prompt's tokens came from by subtracting two counts that the scheduler
takes at different times. The cached tokens are counted when the request first runs, and are -1 until
then. The loaded tokens are counted at each lookup, and lowered after a failed load. So a failed load,
or a load after a preemption, makes a difference negative, and Prometheus refuses it.

Rule: no more tokens count as loaded than as cached, and neither count is below zero.
"""

from kv_patches.engine.addresses import links
from kv_patches.runtime import VLLM, Cure, Inner, Patch, activity, defines

STATS = "vllm.v1.metrics.stats"


def count_prompt(
    count: Inner[None],
    stats: object,
    num_cached_tokens: int,
    num_external_computed_tokens: int,
    prompt_len: int,
) -> None:
    cached = min(max(num_cached_tokens, 0), prompt_len)
    # After a load of the whole prompt, its last token is loaded but computed again.
    most_loaded = prompt_len if cached + 1 == prompt_len else cached
    count(cached, min(max(num_external_computed_tokens, 0), most_loaded), prompt_len)


PATCH = Patch(
    name="scheduler.negative-counter",
    symptom="The API server exits after a failed KV load, or after a load that follows a preemption",
    upstream=(*links("issues", 36533, 37354), Cure("https://github.com/vllm-project/vllm/pull/37460")),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.20"),
    not_needed={
        "this build counts a prompt's tokens once, in the scheduler": defines(f"{STATS}:PrefillStats")
    },
    messages=("ValueError: Counters can only be incremented by non-negative amounts.",),
    cause="After a failed load or a preemption, more prompt tokens counted as loaded than as cached",
    active_if=activity.is_consumer,
)
