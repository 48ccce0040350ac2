"""Where the connector is, and the signs of what each release has mended."""

from typing import Any

from kv_patches.runtime import ASCEND, defines, mentions, release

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
WAITS_ONLY_FOR_RELEASES = defines(f"{WORKER}.handle_released_saves")
"""On 0.30 a step waits only for the saves of the requests that have finished or been preempted."""
CAN_SKIP_NULL_BLOCKS = defines(f"{THREADS_MODULE}:KVCacheStoreSendingThread._skip_null_blocks")
KNOWS_READMISSION = mentions(SCHEDULER_MODULE, "_newly_allocated_req_ids")
FILTERS_LOADS = defines(f"{SCHEDULER}._loading_req_ids")
"""The ranks report only the loads that the scheduler's half still lists."""
FILTERS_SAVES = defines(f"{SCHEDULER}._delayed_free_req_ids")
HEARS_OF_FAILED_GETS = mentions(WORKER_MODULE, "_invalid_block_ids")
_YUANRONG = f"{STORE}.backend.yuanrong_backend:YuanrongBackend"
HIDES_RESULTS = ~HEARS_OF_FAILED_GETS | (
    defines(f"{_YUANRONG}._hetero_client") & ~mentions(f"{_YUANRONG}.get", "failed_set")
)
"""Some backend's `get` returns nothing: each up to 0.20, and Yuanrong's up to 0.22."""
BOUNDS_LOOKUPS = mentions(f"{SCHEDULER_MODULE}:LookupKeyClient", "RCVTIMEO")
FAILS_HYBRID_LOADS = release(ASCEND, ">=0.35") | defines(
    f"{WORKER_MODULE}:KVCacheStoreRecvingThread._finish_failed_receives"
)
"""Its thread has a second method with which a load ends."""
KEY_LAYER_SENDER = f"{THREADS_MODULE}:KVCacheStoreKeyLayerSendingThread"
KEYS_LAYERS = defines(KEY_LAYER_SENDER)
"""With some backend, `use_layerwise` gets and puts each layer of a block under a key of its own."""


def moves_whole_blocks(worker: Any) -> bool:
    return not worker.use_layerwise and vars(worker).get("shared_pool") is None


def block_sizes(worker: Any) -> list[int]:
    """The tokens in a block of each cache group. A compressed group's tensors have fewer rows."""
    sizes: list[int] = vars(worker).get("grouped_block_size", [worker.block_size])
    effective = getattr(worker, "_get_effective_group_block_size", sizes.__getitem__)
    return [effective(group) for group in range(len(sizes))]


def lists_failed_blocks(worker: object) -> bool:
    return "_invalid_block_ids" in vars(worker)


def client_name(backend: object) -> str | None:
    """Where a backend keeps its client. One that starts lazily has none before its first put."""
    return next((name for name in ("store", "_hetero_client") if vars(backend).get(name) is not None), None)


def zeroes_new_blocks(worker: object) -> bool:
    """The first releases' workers have no cache config, and take no hybrid model."""
    config = vars(worker).get("kv_cache_config")
    return bool(config and config.needs_kv_cache_zeroing)
