"""Where the connector is, and the signs of what each release has mended."""

from kv_patches.runtime import Sign, defines, mentions
from kv_patches.scheduler.releases import CONNECTORS
from kv_patches.transfer.saves import lacks

NAME = "MooncakeStoreConnector"
STORE = f"{CONNECTORS}.mooncake.store"
CONNECTOR = f"{STORE}.connector:{NAME}"
SCHEDULER = f"{STORE}.scheduler:MooncakeStoreScheduler"
WORKER_MODULE = f"{STORE}.worker"
WORKER = f"{WORKER_MODULE}:MooncakeStoreWorker"
_RENAMED = f"{CONNECTORS}.mooncake_store"


def _mentions(address: str, identifier: str) -> Sign:
    return mentions(f"{STORE}.{address}", identifier) | mentions(f"{_RENAMED}.{address}", identifier)


ABSENT = {f"this build has no {NAME}": lacks(NAME)}
HOLDS_BLOCKS = _mentions("connector", "bind_gpu_block_pool")
READS_CURRENT_TABLES = _mentions("scheduler", "_apply_current_save_block_ids")
KNOWS_READMISSION = _mentions("scheduler:MooncakeStoreScheduler.build_connector_meta", "PREEMPTED")
REPORTS_EVERY_FAILURE = _mentions("worker", "_load_request")
BOUNDS_LOOKUPS = _mentions("worker", "_lookup_timeout_s")
RECORDS_PROGRESS = defines(f"{WORKER_MODULE}:KVCacheStoreSendingThread._saved_offset")
CUTS_WHOLE_HITS = ~_mentions("worker", "usable_length")
SHARES_KEYS_ACROSS_RANKS = defines(f"{WORKER}.put_step") & defines(f"{WORKER}._kv_cache_groups")
WAS_RENAMED = defines(_RENAMED)
RENAMED_CONNECTOR = f"{_RENAMED}.connector:{NAME}"
RENAMED_WORKER_MODULE = f"{_RENAMED}.worker"
