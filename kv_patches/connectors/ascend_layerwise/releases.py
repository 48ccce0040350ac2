"""What differs between releases of the layerwise connector."""

from kv_patches.connectors.ascend_mooncake.releases import LAYERWISE
from kv_patches.runtime import ASCEND, defines, release

CHECKS_WRITES = defines(f"{LAYERWISE}:SendTask.failed_requests")
"""From 0.26, a signal's `trans_flag` is about its own request. Before, it blames the last one of the step."""
CUTS_PROMPTS = release(ASCEND, ">=0.23")
PREPARE_STEP = "prepare_layerwise_step"
"""From 0.35, this method turns a step's block ids into the kernel's, and `start_load_kv` comes later."""


def cuts_prompts(half: object) -> bool:
    """From 0.23, a hybrid model's KV lacks the prompt's last token."""
    return getattr(half, "need_truncate", False)


def noted_loads(worker: object) -> dict[str, object]:
    """The metadata of the loads that the worker awaits. The oldest releases keep none."""
    return getattr(worker, "_recving_metadata", {})
