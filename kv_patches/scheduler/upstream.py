"""What upstream's own fixes look like in a build's code."""

from kv_patches.runtime import defines, mentions
from kv_patches.scheduler.attach import SCHEDULER

STALE_OUTPUT_FIX = "https://github.com/vllm-project/vllm/pull/48245"
KV_DELIVERY_FIX = "https://github.com/vllm-project/vllm/pull/50297"

TRACKS_STALE_OUTPUT = mentions(f"{SCHEDULER}.update_from_output", "num_stale_output_tokens")
HONOURS_KV_DELIVERY = mentions(SCHEDULER, "requires_kv_delivery")
SPARES_BLOCKS_IN_FLIGHT = defines(f"{SCHEDULER}._request_blocks_can_be_freed")
