"""What the package does to vllm-ascend's schedulers and worker. These rows run inside those for vLLM's."""

from types import ModuleType
from typing import Any

from kv_patches.engine import traits
from kv_patches.engine.addresses import CONNECTOR, MULTI_CONNECTOR, REQUEST, SCHEDULER, STATUS
from kv_patches.engine.children import CHILDREN_SEAMS
from kv_patches.engine.targets import ENGINE_CORE
from kv_patches.ranks import ascend_reports
from kv_patches.ranks.adapter import EXECUTE, stage_report_rows
from kv_patches.runtime import Inner, Target, members
from kv_patches.runtime.patch import ServerConfig
from kv_patches.scheduler import adapter, hybrid_hits, kv_delivery
from kv_patches.scheduler.ascend import (
    copies,
    decode_only,
    deferred_frees,
    job_queue,
    producer_preemption,
    releases,
    stale_output,
)
from kv_patches.scheduler.general.stale_output import DROPPING_SEAMS, KV_DELIVERY_PATCH
from kv_patches.scheduler.releases import COUNTERS, PER_GROUP

BALANCE, RECOMPUTE = Target(releases.BALANCE), Target(releases.RECOMPUTE)
RECOMPUTES_COORDINATOR = Target(
    "vllm_ascend.patch.platform.patch_kv_cache_coordinator:AscendHybridKVCacheCoordinator",
    inside=(RECOMPUTE, lambda scheduler: [scheduler.kv_cache_manager.coordinator]),
)
WORKER = Target("vllm_ascend.worker.worker:NPUWorker")
_COPIES, _DECODE_ONLY = copies.PATCH, decode_only.PATCH
_END_LOAD = "_update_waiting_for_remote_kv(request)"
_FUSED_LAYERS = (
    (releases.MLA, "", releases.FUSES_BOTH_KINDS),
    (releases.MLA, "_mlapo", ~releases.FUSES_BOTH_KINDS),
    (releases.SFA, "_mlapo", releases.ONLY_DECODES),
    (releases.SFA, "_prolog_v3", releases.PROLOG_ONLY_DECODES),
)
_IN_BACKPORT = [
    address.partition(":")[2]
    for address in (CONNECTOR, MULTI_CONNECTOR, *traits.BEST_EFFORT)
    if address.startswith("vllm.")
]


def _padding(scheduler: Any) -> copies.Padding | None:
    return copies.Padding(scheduler) if scheduler.is_mtp_kv_consumer else None


def _keep_config(init: Inner[None], connector: object, vllm_config: ServerConfig) -> None:
    init(vllm_config)
    vars(connector)["_kv_transfer_config"] = vllm_config.kv_transfer_config


def _declare_over_backport(module: ModuleType) -> None:
    """Puts our `requires_kv_delivery` in place of the one that vllm-ascend has backported.

    vllm-ascend sets read-only properties that fail on a connector without a transfer config.
    """
    for name in _IN_BACKPORT:
        kv_delivery.declare(vars(module)[name])


ROWS = (
    # These two replace the copy and never call it. They are on the class, as others derive from it.
    BALANCE.wrap(
        "schedule()",
        copies.schedule_balanced,
        _COPIES,
        uses=("balance_queue", f"{SCHEDULER}.max_num_running_reqs"),
        when=releases.OLD_BALANCE,
    ),
    Target(releases.DYNAMIC, releases.OLD_DYNAMIC).wrap(
        "schedule()",
        copies.schedule_dynamically,
        _COPIES,
        uses=(
            "budget_refiner",
            "vllm_ascend.core.scheduler_dynamic_batch:BudgetRefiner.refine_budget(running_request, budget)",
            *members(SCHEDULER, "schedule()", "max_num_scheduled_tokens"),
        ),
    ),
    RECOMPUTE.each(
        "schedule(...)",
        copies.finish_recomputed,
        _COPIES,
        uses=(
            f"{releases.RECOMPUTE.partition(':')[0]}:RecomputeSchedulerOutput.recomputed_reqs",
            f"{SCHEDULER}.finish_requests(request_ids, finished_status)",
            f"{STATUS}.FINISHED_ABORTED",
            f"{REQUEST}.resumable",
        ),
        when=releases.KEEPS_RECOMPUTED,
    ),
    RECOMPUTE.used(_COPIES, uses=("is_mtp_kv_consumer", f"{REQUEST}.spec_token_ids"), when=releases.PADS),
    RECOMPUTE.each(
        "add_request(request)", copies.Padding.add_request, _COPIES, rule=_padding, when=releases.PADS
    ),
    RECOMPUTE.each(_END_LOAD, copies.Padding.end_load, _COPIES, rule=_padding, when=releases.PADS),
    RECOMPUTE.each(
        _END_LOAD, copies.end_load, _COPIES, uses=(f"{SCHEDULER}.{_END_LOAD}",), when=releases.COUNTS_BLOCKS
    ),
    RECOMPUTES_COORDINATOR.each(
        f"{PER_GROUP}(block_hashes, max_cache_hit_length)",
        hybrid_hits.HybridHits.look_up,
        _COPIES,
        rule=hybrid_hits.if_needed,
        uses=hybrid_hits.SEAMS,
        when=releases.SKIPS_STATES,
    ),
    BALANCE.built(
        producer_preemption.allow_preemption,
        producer_preemption.PATCH,
        uses=("_disable_preemption", *CHILDREN_SEAMS),
    ),
    Target(releases.PROFILING_CHUNK).each(
        "_update_after_schedule(scheduler_output)",
        deferred_frees.count_planned_step,
        deferred_frees.PATCH,
        uses=members(SCHEDULER, "defer_block_free", "sched_step_seq"),
    ),
    Target(releases.JOB_QUEUE).wrap(
        "remove_request(request)", job_queue.forget_removed_head, job_queue.PATCH, uses=("_peeked",)
    ),
    # Stale output, and which connectors need it dropped.
    *adapter.rule_rows(stale_output.PATCH, (*DROPPING_SEAMS, adapter.PREEMPTS_WITH_FATE), COUNTERS),
    *(
        Target(address, releases.lacks_its_config(address)).wrap(
            "__init__(vllm_config, ...)", _keep_config, KV_DELIVERY_PATCH
        )
        for address in traits.KEEP_NO_CONFIG
    ),
    Target(releases.BACKPORT_MODULE, releases.HAS_BACKPORT).imported(
        _declare_over_backport, KV_DELIVERY_PATCH, uses=_IN_BACKPORT
    ),
    # The reports of its worker's PP stages.
    WORKER.wrap(
        EXECUTE,
        ascend_reports.execute_model,
        ascend_reports.PATCH,
        uses=("model_runner", "vllm.sequence:IntermediateTensors"),
    ),
    *stage_report_rows(WORKER, ascend_reports.PATCH),
    # A decode server that cannot prefill.
    *(
        Target(layer, when).wrap(
            f"{releases.FUSE}{suffix}(...)",
            decode_only.note_freed,
            _DECODE_ONLY,
            uses=("vllm_config", "q_proj"),
        )
        for layer, suffix, when in _FUSED_LAYERS
    ),
    WORKER.imported(decode_only.add_report, _DECODE_ONLY, uses=[WORKER.address]),
    ENGINE_CORE.wrap(
        "_initialize_kv_caches(vllm_config)",
        decode_only.ask_workers,
        _DECODE_ONLY,
        uses=(
            "model_executor",
            "vllm.v1.executor.abstract:Executor.collective_rpc",
            "vllm.config.model:ModelConfig.use_mla",
        ),
    ),
    *adapter.local_prefill_rows(_DECODE_ONLY),
)
