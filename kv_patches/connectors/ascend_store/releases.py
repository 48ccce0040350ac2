"""Where the connector is, and the signs of what each release has mended."""

from kv_patches.runtime import defines, mentions

NAME = "AscendStoreConnector"
TRANSFER = "vllm_ascend.distributed.kv_transfer"
STORE = f"{TRANSFER}.kv_pool.ascend_store"
CONNECTOR_MODULE, SCHEDULER_MODULE = f"{STORE}.ascend_store_connector", f"{STORE}.pool_scheduler"
WORKER_MODULE, THREADS_MODULE = f"{STORE}.pool_worker", f"{STORE}.kv_transfer"
CONNECTOR = f"{CONNECTOR_MODULE}:{NAME}"
SCHEDULER = f"{SCHEDULER_MODULE}:KVPoolScheduler"
WORKER = f"{WORKER_MODULE}:KVPoolWorker"
BACKEND = f"{STORE}.backend.mooncake_backend:MooncakeBackend"

WAITS_FOR_SAVES = mentions(f"{WORKER}.wait_for_save", "join") | mentions(WORKER, "add_save_batch")
"""Before the blocks of a save can be written again."""
CAN_SKIP_NULL_BLOCKS = defines(f"{THREADS_MODULE}:KVCacheStoreSendingThread._skip_null_blocks")
KNOWS_READMISSION = mentions(SCHEDULER_MODULE, "_newly_allocated_req_ids")
FILTERS_LOADS = defines(f"{SCHEDULER}._loading_req_ids")
"""The ranks report only the loads that the scheduler's half still lists."""
FILTERS_SAVES = defines(f"{SCHEDULER}._delayed_free_req_ids")
HEARS_OF_FAILED_GETS = mentions(WORKER_MODULE, "_invalid_block_ids")
BOUNDS_LOOKUPS = mentions(f"{SCHEDULER_MODULE}:LookupKeyClient", "RCVTIMEO")
