"""What the package wraps here, and in which order."""

from kv_patches.scheduler.adapter import local_prefill_rows

ROWS = (*local_prefill_rows("worker.stand-in-media"),)
