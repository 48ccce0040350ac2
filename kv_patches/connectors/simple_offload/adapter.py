"""What the package wraps of `SimpleCPUOffloadConnector`."""

from kv_patches.connectors.simple_offload import copies
from kv_patches.connectors.simple_offload.copies import PATCH, SimpleOffload
from kv_patches.engine.addresses import BLOCK, CONNECTORS, OUTPUT, POOL
from kv_patches.engine.targets import SCHEDULER
from kv_patches.runtime import Target, members, state_of
from kv_patches.scheduler.releases import BLOCK_SIZE_SEAMS, ZEROES_LOADED_BLOCKS
from kv_patches.transfer import cache_hits, targets

_PACKAGE = "vllm.v1.simple_kv_offload"
CONNECTOR = Target(f"{CONNECTORS}.simple_cpu_offload_connector:SimpleCPUOffloadConnector")
# The connector has none without prefix caching.
PLANNER = targets.half_of(CONNECTOR, f"{_PACKAGE}.manager:SimpleCPUOffloadScheduler", "scheduler_manager")
# From 0.24 a save waits, and from 0.26 the scheduler does not zero the blocks of a load.
WORKER = Target(f"{_PACKAGE}.worker:SimpleCPUOffloadWorker", ZEROES_LOADED_BLOCKS)

_OF_PLANNER = (
    *(
        "cpu_block_pool",
        "has_pending_stores()",
        "_lazy_mode",
        "_target_free",
        CONNECTOR.seam("scheduler_manager"),
    ),
    *(*BLOCK_SIZE_SEAMS, *cache_hits.SEAMS, f"{POOL}.free_blocks(ordered_blocks)"),
    *members(BLOCK, "block_hash", "reset_hash()"),
    *members(f"{OUTPUT}:SchedulerOutput", "num_scheduled_tokens", "finished_req_ids"),
    "vllm.v1.core.single_type_kv_cache_manager:ChunkedLocalAttentionManager.attention_chunk_size",
)
_OF_WORKER = (
    f"{_PACKAGE}.copy_backend:DmaCopyBackend._store_params",
    f"{_PACKAGE}.cuda_mem_ops:BatchMemcpyParams.attrs",
    *("_connector_metadata", "device", "load_stream", "store_stream", "_backend"),
    *members(f"{_PACKAGE}.worker:SimpleCPUOffloadMetadata", "load_gpu_blocks", "store_gpu_blocks"),
)

ROWS = (
    cache_hits.recurrent_states_row(CONNECTOR, PATCH),
    PLANNER.used(PATCH, uses=_OF_PLANNER),
    PLANNER.each(
        "get_num_new_matched_tokens(request, num_computed_tokens)",
        SimpleOffload.offer,
        PATCH,
        rule=SimpleOffload,
    ),
    PLANNER.each(
        "_process_store_completion(gpu_block_ids, cpu_block_ids)",
        SimpleOffload.publish,
        PATCH,
        rule=SimpleOffload,
    ),
    PLANNER.each(
        "prepare_store_specs(scheduler_output)",
        copies.save_lazily,
        PATCH,
        only_if=lambda each: each._lazy_mode,
    ),
    SCHEDULER.each(
        "has_finished_requests()",
        copies.needs_a_step,
        PATCH,
        only_if=lambda each: state_of(each, copies.planners),
    ),
    WORKER.each("get_finished(...)", copies.after_the_model, PATCH, uses=_OF_WORKER),
)
