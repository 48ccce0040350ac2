"""What differs between releases, and between vLLM's scheduler and vllm-omni's, each under one name.

Every name that is probed here is a seam, so a rename stops start-up. It is one of several alternatives
(`a | b`), or is in a dict that gives the sign of the builds that must have it.
"""

import functools
import inspect
from collections.abc import Collection, Iterable, Sequence

from kv_patches.engine.addresses import (
    COORDINATOR,
    GROUP_MANAGER,
    MANAGER,
    OUTPUT,
    POOL,
    REQUEST,
    RUNNER_OUTPUT,
    SCHEDULER,
)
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
from kv_patches.engine.releases import HAS_V1_RUNNER
from kv_patches.runtime import VLLM, Sign, defines, mentions, release

RECOMPUTE_MODULE = "vllm_ascend.core.recompute_scheduler"
OMNI_MODULE = "vllm_omni.core.sched.omni_ar_scheduler"
OMNI_SCHEDULER = f"{OMNI_MODULE}:OmniARScheduler"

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
ENDS_TURNS = mentions(f"{SCHEDULER}._handle_stopped_request", "drop_stale_output") & mentions(
    f"{SCHEDULER}._update_request_as_session", "keep_end"
)
"""From 0.33 the scheduler drops a finished turn's output, and keeps a preempted session's context."""
SLEEPS_ON_HOLDS = ~mentions(f"{SCHEDULER}.has_finished_requests", "connector")
ZEROES_LOADED_BLOCKS = ~defines(f"{SCHEDULER}._skip_zero_block_ids") & ~release(VLLM, ">=0.26")
COPIES_RESERVE_NOTHING = defines(f"{SCHEDULER}._inflight_prefills") & (
    mentions(RECOMPUTE_MODULE, "allocate_slots") & ~mentions(RECOMPUTE_MODULE, "reserved_blocks")
)
"""vllm-ascend's copies of `schedule` can be older than vLLM's reservations for loads."""

_HAS_OMNI = defines(OMNI_MODULE)

_ALLOCATE, _SPLIT = f"{COORDINATOR}.allocate_new_computed_blocks", f"{SCHEDULER}._mamba_block_aligned_split"
LOADS_GROUP_BY_GROUP = defines(_ALLOCATE) & ~mentions(_ALLOCATE, "allocate_external_computed_blocks")
RUNS_PAST_BLOCK_ENDS = defines(_SPLIT) & ~mentions(_SPLIT, "next_block_boundary")
PER_GROUP = "find_longest_cache_hit_per_group"
TAKES_COMMON_HITS = mentions(SCHEDULER, "get_computed_blocks") & ~mentions(SCHEDULER, PER_GROUP)
STRIPS_COVERED_MEDIA = HAS_V1_RUNNER & mentions(
    f"{OUTPUT}:NewRequestData.from_request", "strip_covered_mm_data"
)
KEEPS_LOGPROBS_IN_BATCH = defines("vllm.v1.worker.gpu_input_batch:InputBatch.in_progress_prompt_logprobs_cpu")
SERVING_CLASSES = {
    address: defines(f"{address}._raise_if_error")
    for address in (
        "vllm.entrypoints.openai.engine.serving:OpenAIServing",
        "vllm.entrypoints.generate.base.serving:GenerateBaseServing",
    )
}
"""A build that has moved that method only loses our error messages, which is no reason to refuse it."""

# Output in flight.

_SKIP_COUNTERS = ("discard_latest_async_tokens", "async_tokens_to_discard", "num_stale_output_tokens")
COUNTER_SEAMS = (
    " | ".join(f"{REQUEST}.{name}" for name in _SKIP_COUNTERS),
    f"{REQUEST}.num_output_placeholders",
)
COUNTERS = {
    f"{REQUEST}.num_in_flight_tokens": TRACKS_STALE_OUTPUT,
    f"{REQUEST}.num_output_placeholder_steps": defines(f"{SCHEDULER}._needs_no_more_steps")
    & release(VLLM, ">=0.35"),
}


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


PROMPT_LOGPROBS = {
    f"{RUNNER_OUTPUT}.prompt_token_id_logprobs_dict": defines(
        "vllm.v1.engine:EngineCoreOutput.prompt_token_id_logprobs"
    )
}


def prompt_logprobs_fields() -> list[str]:
    from vllm.v1 import outputs

    names = ("prompt_logprobs_dict", "prompt_token_id_logprobs_dict")
    return [name for name in names if name in outputs.ModelRunnerOutput.__dataclass_fields__]


# Blocks.

BLOCK_SIZE_SEAMS = (f"{COORDINATOR}.single_type_managers", f"{GROUP_MANAGER}.block_size")
BLOCK_COUNT_SEAMS = (
    f"{SCHEDULER}.max_model_len",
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


CASCADE = {f"{OUTPUT}:SchedulerOutput.num_common_prefix_blocks": release(VLLM, "<0.34")}


def has_common_prefix(batch: SchedulerOutput) -> bool:
    """Whether the batch has a common prefix for cascade attention, which is possible up to 0.33."""
    return any(getattr(batch, "num_common_prefix_blocks", ()))


DEFERRING = {f"{SCHEDULER}.defer_block_free": DEFERS_FREES}


def defers_frees(scheduler: Scheduler) -> bool:
    """Whether the engine defers frees: from 0.24 on a consumer, and from 0.36 if a connector loads."""
    return bool(vars(scheduler).get("defer_block_free"))


def deferred_by_engine(scheduler: Scheduler) -> list[Sequence[Block]]:
    """The frees that the engine itself has deferred, from 0.24. `worker.preemption-storm` has the seam."""
    return [blocks for _, blocks in vars(scheduler).get("deferred_frees", ())]


# Waiting requests.

CAN_BE_FREED = "_request_blocks_can_be_freed"
"""From 0.30, a request that finds no room waits if this says no of its victim."""
SELECT_QUEUE = "_select_waiting_queue_for_scheduling"
WAITING_SEAMS = (
    f"{SCHEDULER}.waiting",
    f"{SCHEDULER}.skipped_waiting | {SCHEDULER}.kv_holding_waiting",
    f"{MANAGER}.free(request)",
)
WAITING = {
    f"{SCHEDULER}.{name}": defines(f"{SCHEDULER}.{companion}")
    for name, companion in {
        "_free_request_blocks": "deferred_frees",
        "_inflight_prefills": "_inflight_prefill_reserved_blocks",
        "_set_kv_fetch_stage": "_kv_fetch_stages",
        "_unreserve_parked": "_parked_reservations",
        "_refresh_queued_workload": "queued_workload_tally",
    }.items()
}


def load_queue(scheduler: Scheduler) -> RequestQueue:
    """Where a request waits during and after its load."""
    return vars(scheduler)["kv_holding_waiting" if serves_loaded_first(scheduler) else "skipped_waiting"]


HEAP = "vllm.v1.core.sched.request_queue:PriorityRequestQueue._heap"


def heap_of(queue: RequestQueue) -> list[Request]:
    """The heap of vLLM's own priority queue. Any other queue, such as a plugin's, gives an empty list."""
    return vars(queue)["_heap"] if type(queue).__name__ == "PriorityRequestQueue" else []


def can_wait_for_blocks(scheduler: Scheduler) -> bool:
    return hasattr(scheduler, CAN_BE_FREED)


def serves_loaded_first(scheduler: Scheduler) -> bool:
    return "kv_holding_waiting" in vars(scheduler)


def reserves_for_loads(scheduler: Scheduler) -> bool:
    """Whether the scheduler itself reserves blocks for the rest of a loading prompt, as from 0.23."""
    return hasattr(scheduler, "_inflight_prefills")


def load_failures(output: ModelRunnerOutput) -> tuple[set[int], set[str]]:
    """The blocks whose load has failed in a step, and the requests, which a report can name from 0.30."""
    if not (report := output.kv_connector_output):
        return set(), set()
    return report.invalid_block_ids, set(getattr(report, "failed_recving", None) or ())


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

NAMES_FAILED_REQUESTS = defines("vllm.v1.outputs:KVConnectorOutput.failed_recving")
"""From 0.30, a connector can name a failed async load by its request."""
RUNNERS = dict.fromkeys(
    (f"{SCHEDULER}.use_v2_model_runner", f"{OUTPUT}:CachedRequestData.resumed_req_ids"), HAS_V1_RUNNER
)
CACHED_TOKENS = {f"{REQUEST}.num_cached_tokens": defines("vllm.v1.engine:EngineCoreOutput.num_cached_tokens")}
ABORTED_LOADS = {
    f"{SCHEDULER}._aborted_kv_loads": defines(f"{SCHEDULER}._admits_inflight_kv_load")
    & release(VLLM, ">=0.35")
}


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
    """Takes an aborted load off the scheduler's count of loads.

    0.35 counts an aborted load against its limit of loads, until it sees the report.
    """
    vars(scheduler).get("_aborted_kv_loads", set()).discard(request_id)


# Prefills.

PREFILLS = {
    f"{REQUEST}.replay_start": defines(f"{SCHEDULER}._mark_prefix_replay"),
    f"{SCHEDULER}.adaptive_long_prefill_threshold": release(VLLM, ">=0.31"),
}


def longest_chunk(scheduler: Scheduler) -> int:
    """The limit on a prefill's chunk, or 0. From 0.31, a request that is left alone is not held to it."""
    threshold: int = scheduler.vllm_config.scheduler_config.long_prefill_token_threshold
    return 0 if hasattr(scheduler, "adaptive_long_prefill_threshold") else threshold


def start_after_hit(request: Request, hit: int) -> int:
    """The first token to compute. From 0.31, some models compute the end of a hit again."""
    return hit and (getattr(request, "replay_start", 0) or hit)


REPLAYS = {f"{SCHEDULER}.prefix_replay_tokens": defines(f"{SCHEDULER}._mark_prefix_replay")}


def replays_windows(scheduler: Scheduler) -> bool:
    """From 0.31, some models compute their windows again after a hit, so a load need not bring them."""
    return bool(getattr(scheduler, "prefix_replay_tokens", 0))


def looks_up_each_group(scheduler: Scheduler) -> bool:
    return hasattr(scheduler.kv_cache_manager.coordinator, PER_GROUP) and vars(scheduler)["has_mamba_layers"]


# vllm-omni. Its schedulers set their attributes after the adapter is built.

NEXT_STAGE = {f"{OMNI_SCHEDULER}._should_transfer_kv_for_request": _HAS_OMNI}
CHUNKS = {f"{OMNI_SCHEDULER}.chunk_transfer_adapter": _HAS_OMNI}
EXTRACTIONS = {
    f"{OMNI_SCHEDULER}.waiting_for_transfer_free": _HAS_OMNI,
    f"{OMNI_SCHEDULER}.transfer_triggered_requests": _HAS_OMNI,
    "vllm_omni.outputs:OmniModelRunnerOutput.kv_extracted_req_ids": _HAS_OMNI,
}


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


def is_missing(seam: str) -> Sign:
    return ~defines(seam)


def has_module_of(address: str) -> Sign:
    return defines(address.partition(":")[0])
