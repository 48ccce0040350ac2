"""What differs between releases, and between vLLM's scheduler and vllm-omni's, each under one name.

Every name that is probed here is a seam, so a rename stops start-up: either one of several
alternatives (`a | b`), or a hook from `expects`.
"""

import functools
import inspect
from collections.abc import Collection, Iterable, Sequence

from kv_patches.engine.protocols import (
    Block,
    CachedRequestData,
    CacheGroupManager,
    KVCacheBlocks,
    ModelRunnerOutput,
    Request,
    RequestQueue,
    Scheduler,
    SchedulerOutput,
)
from kv_patches.runtime import VLLM, Hook, Sign, connectors, defines, mentions, release

MODULE = "vllm.v1.core.sched.scheduler"
SCHEDULER = f"{MODULE}:Scheduler"
REQUEST = "vllm.v1.request:Request"
STATUS = "vllm.v1.request:RequestStatus"
OUTPUT = "vllm.v1.core.sched.output"
RUNNER_OUTPUT = "vllm.v1.outputs:ModelRunnerOutput"
QUEUE = "vllm.v1.core.sched.request_queue:RequestQueue"
MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
COORDINATOR = "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator"
GROUP_MANAGER = "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager"
POOL = "vllm.v1.core.block_pool:BlockPool"
CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
CONNECTOR = f"{CONNECTORS}.base:KVConnectorBase_V1"
MULTI_CONNECTOR = f"{CONNECTORS}.multi_connector:MultiConnector"
BALANCE_MODULE = "vllm_ascend.patch.platform.patch_balance_schedule"
RECOMPUTE_MODULE = "vllm_ascend.core.recompute_scheduler"
ASCEND_MOONCAKE_MODULES = tuple(
    f"vllm_ascend.distributed.kv_transfer.kv_p2p.{name}_connector" for name in ("mooncake", "mooncake_hybrid")
)
OMNI_MODULE = "vllm_omni.core.sched.omni_ar_scheduler"
OMNI_SCHEDULER = f"{OMNI_MODULE}:OmniARScheduler"


def expects(seam: str, where: Sign) -> Hook:
    """Declares a seam that only some builds have. Start-up fails if `where` holds and it is missing."""
    return Hook(MODULE, lambda module: None, (seam,), when=where & ~defines(seam))


def links(kind: str, *numbers: int) -> tuple[str, ...]:
    return tuple(f"https://github.com/vllm-project/vllm/{kind}/{number}" for number in numbers)


# Upstream's own fixes.

STALE_OUTPUT_FIX = "https://github.com/vllm-project/vllm/pull/48245"
KV_DELIVERY_FIX = "https://github.com/vllm-project/vllm/pull/50297"
DEFERRED_FREE_FIX = "https://github.com/vllm-project/vllm/pull/45357"
PREEMPTION_STORM_FIX = "https://github.com/vllm-project/vllm/pull/49675"

TRACKS_STALE_OUTPUT = mentions(f"{SCHEDULER}.update_from_output", "num_stale_output_tokens")
HONOURS_KV_DELIVERY = mentions(SCHEDULER, "requires_kv_delivery")
SPARES_BLOCKS_IN_FLIGHT = defines(f"{SCHEDULER}._request_blocks_can_be_freed")
DEFERS_FREES = defines(f"{SCHEDULER}.deferred_frees")
FREES_AT_ONCE = mentions(f"{SCHEDULER}._preempt_request", "kv_cache_manager") & ~DEFERS_FREES
SLEEPS_ON_HOLDS = ~mentions(f"{SCHEDULER}.has_finished_requests", "connector")
ZEROES_LOADED_BLOCKS = ~defines(f"{SCHEDULER}._skip_zero_block_ids") & ~release(VLLM, ">=0.26")
COPIES_RESERVE_NOTHING = defines(f"{SCHEDULER}._inflight_prefills") & (
    mentions(RECOMPUTE_MODULE, "allocate_slots") & ~mentions(RECOMPUTE_MODULE, "reserved_blocks")
)
"""vllm-ascend's copies of `schedule` can be older than vLLM's reservations for loads."""

_HAS_OMNI = defines(OMNI_MODULE)
HAS_V1_RUNNER = defines("vllm.v1.worker.gpu_model_runner:GPUModelRunner._update_states")

# Output in flight.

_SKIP_COUNTERS = ("discard_latest_async_tokens", "async_tokens_to_discard", "num_stale_output_tokens")
COUNTER_SEAMS = (
    " | ".join(f"{REQUEST}.{name}" for name in _SKIP_COUNTERS),
    f"{REQUEST}.num_output_placeholders",
)
COUNTER_HOOKS = (
    expects(f"{REQUEST}.num_in_flight_tokens", where=TRACKS_STALE_OUTPUT),
    expects(
        f"{REQUEST}.num_output_placeholder_steps",
        where=defines(f"{SCHEDULER}._needs_no_more_steps") & release(VLLM, ">=0.35"),
    ),
)


def expect_no_output(request: Request) -> None:
    """Turns off the engine's own ways to skip output, which miscount, so that none is skipped twice."""
    for counter in ("num_output_placeholders", "num_output_placeholder_steps", *_SKIP_COUNTERS):
        if vars(request).get(counter):
            setattr(request, counter, 0)


def count_as_landed(request: Request, tokens: int) -> None:
    """Takes `tokens` off the request's counts in flight, as each step's output does from 0.26."""
    for counter in ("num_in_flight_tokens", "num_stale_output_tokens"):
        if count := vars(request).get(counter):
            setattr(request, counter, count - tokens)


PROMPT_LOGPROBS_HOOKS = (
    expects(
        f"{RUNNER_OUTPUT}.prompt_token_id_logprobs_dict",
        where=defines("vllm.v1.engine:EngineCoreOutput.prompt_token_id_logprobs"),
    ),
)


def prompt_logprobs_fields() -> list[str]:
    from vllm.v1 import outputs

    names = ("prompt_logprobs_dict", "prompt_token_id_logprobs_dict")
    return [name for name in names if name in outputs.ModelRunnerOutput.__dataclass_fields__]


# Blocks.

BLOCK_SIZE_SEAMS = (f"{COORDINATOR}.single_type_managers", f"{GROUP_MANAGER}.block_size")
BLOCK_COUNT_SEAMS = (
    "Scheduler.max_model_len",
    f"{MANAGER}.coordinator",
    f"{MANAGER}.empty_kv_cache_blocks",
    f"{POOL}.get_num_free_blocks()",
    f"{COORDINATOR}.get_num_blocks_to_allocate"
    "(request_id, num_tokens, new_computed_blocks, num_encoder_tokens, total_computed_tokens, ...)",
)


def block_sizes(scheduler: Scheduler) -> list[int]:
    """The tokens in a block, for each cache group."""
    return [group.block_size for group in scheduler.kv_cache_manager.coordinator.single_type_managers]


def blocks_needed(
    scheduler: Scheduler,
    request: Request,
    computed: int,
    tokens: int,
    lookahead: int = 0,
    hit: KVCacheBlocks | None = None,
) -> int:
    """The free blocks that it takes for `request` to hold `tokens`. `hit` is its prefix-cache hit."""
    manager = scheduler.kv_cache_manager
    local = {"num_local_computed_tokens": computed} if _counts_local_tokens() else {}
    return manager.coordinator.get_num_blocks_to_allocate(
        request_id=request.request_id,
        num_tokens=min(tokens + lookahead, scheduler.max_model_len),
        new_computed_blocks=(hit or manager.empty_kv_cache_blocks).blocks,
        num_encoder_tokens=0,
        total_computed_tokens=computed,
        num_tokens_main_model=tokens,
        **local,
    )


@functools.cache
def _counts_local_tokens() -> bool:
    """Whether the cache coordinator takes `num_local_computed_tokens`, as it does from 0.26."""
    from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator

    count = KVCacheCoordinator.get_num_blocks_to_allocate
    return "num_local_computed_tokens" in inspect.signature(count).parameters


WINDOW_SEAMS = (
    *BLOCK_SIZE_SEAMS,
    f"{SCHEDULER}.max_model_len",
    f"{GROUP_MANAGER}.get_num_skipped_tokens(num_computed_tokens)",
)


def window_groups(scheduler: Scheduler) -> dict[int, CacheGroupManager]:
    """By index, the cache groups that drop blocks as they go: windows and recurrent states."""
    groups = enumerate(scheduler.kv_cache_manager.coordinator.single_type_managers)
    return {at: group for at, group in groups if group.get_num_skipped_tokens(scheduler.max_model_len)}


CASCADE_HOOK = expects(f"{OUTPUT}:SchedulerOutput.num_common_prefix_blocks", where=release(VLLM, "<0.34"))


def has_common_prefix(batch: SchedulerOutput) -> bool:
    """Whether the batch has a common prefix for cascade attention, which is possible up to 0.33."""
    return any(getattr(batch, "num_common_prefix_blocks", ()))


def defers_frees(scheduler: Scheduler) -> bool:
    """Whether the engine defers frees: from 0.24 on a consumer, and from 0.36 if a connector loads."""
    return bool(vars(scheduler).get("defer_block_free"))


def deferred_by_engine(scheduler: Scheduler) -> list[Sequence[Block]]:
    """The frees that the engine itself has deferred, from 0.24. `worker.preemption-storm` has the seam."""
    return [blocks for _, blocks in vars(scheduler).get("deferred_frees", ())]


# Waiting requests.

SELECT_QUEUE = "_select_waiting_queue_for_scheduling"
WAITING_SEAMS = (
    "Scheduler.waiting",
    "Scheduler.skipped_waiting | Scheduler.kv_holding_waiting",
    f"{MANAGER}.free(request)",
)
WAITING_HOOKS = tuple(
    expects(f"{SCHEDULER}.{name}", where=defines(f"{SCHEDULER}.{companion}"))
    for name, companion in {
        "_free_request_blocks": "deferred_frees",
        "_inflight_prefills": "_inflight_prefill_reserved_blocks",
        "_set_kv_fetch_stage": "_kv_fetch_stages",
        "_unreserve_parked": "_parked_reservations",
        "_refresh_queued_workload": "queued_workload_tally",
    }.items()
)


def load_queue(scheduler: Scheduler) -> RequestQueue:
    """Where a request waits during and after its load."""
    return vars(scheduler)["kv_holding_waiting" if serves_loaded_first(scheduler) else "skipped_waiting"]


def serves_loaded_first(scheduler: Scheduler) -> bool:
    return "kv_holding_waiting" in vars(scheduler)


def reserves_for_loads(scheduler: Scheduler) -> bool:
    """Whether the scheduler itself reserves blocks for the rest of a loading prompt, as from 0.23."""
    return hasattr(scheduler, "_inflight_prefills")


def set_computed(scheduler: Scheduler, request: Request, tokens: int) -> None:
    request.num_computed_tokens = tokens
    if hasattr(scheduler, "_refresh_queued_workload"):  # 0.35
        scheduler._refresh_queued_workload(request)


def free_blocks_and_reservation(scheduler: Scheduler, request: Request) -> None:
    if hasattr(scheduler, "_free_request_blocks"):  # from 0.24
        scheduler._free_request_blocks(request)
    else:
        scheduler.kv_cache_manager.free(request)
    if hasattr(scheduler, "_inflight_prefills"):  # from 0.23
        scheduler._inflight_prefills.discard(request)
    if hasattr(scheduler, "_set_kv_fetch_stage"):  # from 0.32
        scheduler._set_kv_fetch_stage(request, None)
    if hasattr(scheduler, "_unreserve_parked"):  # 0.35
        scheduler._unreserve_parked(request)


# Failed and aborted loads.

RUNNER_HOOKS = (
    expects(f"{SCHEDULER}.use_v2_model_runner", where=HAS_V1_RUNNER),
    expects(f"{OUTPUT}:CachedRequestData.resumed_req_ids", where=HAS_V1_RUNNER),
)
FAILED_LOAD_HOOKS = (
    expects(
        f"{SCHEDULER}._handle_failed_recving",
        where=defines("vllm.v1.outputs:KVConnectorOutput.failed_recving"),
    ),
    *RUNNER_HOOKS,
    expects(
        f"{REQUEST}.num_cached_tokens", where=defines("vllm.v1.engine:EngineCoreOutput.num_cached_tokens")
    ),
)
ABORTED_LOAD_HOOKS = (
    expects(
        f"{SCHEDULER}._aborted_kv_loads",
        where=defines(f"{SCHEDULER}._admits_inflight_kv_load") & release(VLLM, ">=0.35"),
    ),
)


def names_failed_requests(scheduler: Scheduler) -> bool:
    """From 0.30, a connector can name a failed async load by its request."""
    return hasattr(scheduler, "_handle_failed_recving")


def uses_v1_runner(scheduler: Scheduler) -> bool:
    return not vars(scheduler).get("use_v2_model_runner", True)


def resumed_requests(cached: CachedRequestData) -> Collection[str]:
    """The ids of the resumed requests. Releases without the V1 runner resume a request as a new one."""
    return vars(cached).get("resumed_req_ids", ())


def count_no_cached_tokens(request: Request) -> None:
    """Sets a count of -1 cached tokens to 0. Up to 0.19 an error would carry it to the API server."""
    if vars(request).get("num_cached_tokens", 0) < 0:
        vars(request)["num_cached_tokens"] = 0


def end_aborted_load(scheduler: Scheduler, request_id: str) -> None:
    """0.35 counts an aborted load against its limit of loads, until it sees the report."""
    vars(scheduler).get("_aborted_kv_loads", set()).discard(request_id)


# Connectors.

CHILDREN_SEAMS = (f"{MULTI_CONNECTOR}._connectors", f"{MULTI_CONNECTOR}._requests_to_connector")


def leaf_connectors(connector: object | None) -> list[object]:
    """The connector, or the children of a `MultiConnector`."""
    if connector is None:
        return []
    children = connectors.children_of(connector)
    return [leaf for child in children for leaf in leaf_connectors(child)] if children else [connector]


def loader_of(connector: object, request_id: str) -> object:
    """The connector, or the child of a `MultiConnector` that loads the request."""
    child = vars(connector).get("_requests_to_connector", {}).get(request_id)
    return connector if child is None else loader_of(vars(connector)["_connectors"][child], request_id)


def is_instance(connector: object, address: str) -> bool:
    """`address` is "module:Name", so that a server with another connector does not import this one."""
    return any(f"{cls.__module__}:{cls.__name__}" == address for cls in type(connector).__mro__)


def is_kind(connector: object, *prefixes: str) -> bool:
    """Whether a class of `connector` has a name with such a prefix. Its module varies with its maker."""
    return any(cls.__name__.startswith(prefixes) for cls in type(connector).__mro__)


# vllm-omni. Its schedulers set their attributes after the adapter is built.

NEXT_STAGE_HOOKS = (expects(f"{OMNI_SCHEDULER}._should_transfer_kv_for_request", where=_HAS_OMNI),)
CHUNK_HOOKS = (expects(f"{OMNI_SCHEDULER}.chunk_transfer_adapter", where=_HAS_OMNI),)
EXTRACTION_HOOKS = (
    expects(f"{OMNI_SCHEDULER}.waiting_for_transfer_free", where=_HAS_OMNI),
    expects(f"{OMNI_SCHEDULER}.transfer_triggered_requests", where=_HAS_OMNI),
    expects("vllm_omni.outputs:OmniModelRunnerOutput.kv_extracted_req_ids", where=_HAS_OMNI),
)


def is_omni_stage(scheduler: Scheduler) -> bool:
    return hasattr(scheduler, "_should_transfer_kv_for_request")


def feeds_next_stage(scheduler: Scheduler, request: Request) -> bool:
    """Whether a vllm-omni stage sends this request's KV to the next, which takes no KV connector."""
    if hasattr(scheduler, "_should_transfer_kv_for_request"):
        return scheduler._should_transfer_kv_for_request(request.request_id)
    return False


def is_fed_in_chunks(scheduler: Scheduler) -> bool:
    return bool(vars(scheduler).get("chunk_transfer_adapter"))


def awaits_extraction(scheduler: Scheduler, request_id: str) -> bool:
    """Whether the stage frees the finished request when its own copy of the KV ends."""
    return request_id in vars(scheduler).get("waiting_for_transfer_free", ())


def finished_extractions(output: ModelRunnerOutput) -> Iterable[str]:
    return getattr(output, "kv_extracted_req_ids", None) or ()


def stop_awaiting_extraction(scheduler: Scheduler, request_id: str) -> None:
    for name in ("waiting_for_transfer_free", "transfer_triggered_requests"):
        vars(scheduler)[name].discard(request_id)
