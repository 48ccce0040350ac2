"""Where vLLM keeps the classes that several areas touch, in the notation of seams."""

SCHEDULER_MODULE = "vllm.v1.core.sched.scheduler"
SCHEDULER = f"{SCHEDULER_MODULE}:Scheduler"
REQUEST = "vllm.v1.request:Request"
STATUS = "vllm.v1.request:RequestStatus"
OUTPUT = "vllm.v1.core.sched.output"
RUNNER_OUTPUT = "vllm.v1.outputs:ModelRunnerOutput"
REPORT = "vllm.v1.outputs:KVConnectorOutput"
QUEUE = "vllm.v1.core.sched.request_queue:RequestQueue"
MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
COORDINATOR = "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator"
GROUP_MANAGER = "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager"
POOL = "vllm.v1.core.block_pool:BlockPool"
BLOCK = "vllm.v1.core.kv_cache_utils:KVCacheBlock"
CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
CONNECTOR = f"{CONNECTORS}.base:KVConnectorBase_V1"
MULTI_CONNECTOR = f"{CONNECTORS}.multi_connector:MultiConnector"
ASCEND_CONNECTORS = "vllm_ascend.distributed.kv_transfer"


def links(kind: str, *numbers: int) -> tuple[str, ...]:
    """The addresses of vLLM's "issues" or "pull" requests."""
    return tuple(f"https://github.com/vllm-project/vllm/{kind}/{number}" for number in numbers)
