"""The engine's objects on which several adapters put rows.

Rows on the scheduler and on its parts are `each` or `built`. vllm-ascend and vllm-omni derive schedulers that
override a method without calling vLLM's, and only a wrapper on the instance is outside those.
"""

from kv_patches.engine import addresses
from kv_patches.engine.children import leaf_connectors
from kv_patches.engine.releases import HAS_V1_RUNNER
from kv_patches.runtime import Target, adapter

SCHEDULER = Target(addresses.SCHEDULER)
SCHEDULERS_CONNECTOR = Target(
    addresses.CONNECTOR, inside=(SCHEDULER, lambda each: [] if each.connector is None else [each.connector])
)
LEAF_CONNECTOR = Target(addresses.CONNECTOR, inside=(SCHEDULER, lambda each: leaf_connectors(each.connector)))
"""The scheduler's connector, or each child of its `MultiConnector`."""
CACHE_MANAGER = Target(addresses.MANAGER, inside=(SCHEDULER, lambda each: [each.kv_cache_manager]))
BLOCK_POOL = Target(addresses.POOL, inside=(SCHEDULER, lambda each: [each.kv_cache_manager.block_pool]))
COORDINATOR = Target(
    addresses.COORDINATOR, inside=(SCHEDULER, lambda each: [each.kv_cache_manager.coordinator])
)

ENGINE_CORE = adapter.ENGINE_CORE
OUTPUT_PROCESSOR = Target("vllm.v1.engine.output_processor:OutputProcessor")
AGGREGATOR = Target("vllm.distributed.kv_transfer.kv_connector.utils:KVOutputAggregator")

V1_RUNNER = Target("vllm.v1.worker.gpu_model_runner:GPUModelRunner", when=HAS_V1_RUNNER)
V2_RUNNER = Target("vllm.v1.worker.gpu.model_runner:GPUModelRunner")
