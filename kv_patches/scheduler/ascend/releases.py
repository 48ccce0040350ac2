"""Which of vllm-ascend's schedulers and attention layers have which fault."""

import ast

from kv_patches.engine.addresses import SCHEDULER
from kv_patches.runtime import VLLM, Sign, defines, mentions, release
from kv_patches.runtime.build import Build
from kv_patches.scheduler.releases import PER_GROUP, RECOMPUTE_MODULE

BALANCE_MODULE = "vllm_ascend.patch.platform.patch_balance_schedule"
PROFILING_CHUNK_MODULE = "vllm_ascend.core.scheduler_profiling_chunk"
JOB_MODULE = "vllm_ascend.core.batch_job_aware_scheduler"
BACKPORT_MODULE = "vllm_ascend.patch.platform.patch_kv_delivery_preemption"
BALANCE = f"{BALANCE_MODULE}:BalanceScheduler"
DYNAMIC = "vllm_ascend.core.scheduler_dynamic_batch:SchedulerDynamicBatch"
RECOMPUTE = f"{RECOMPUTE_MODULE}:RecomputeScheduler"
PROFILING_CHUNK = f"{PROFILING_CHUNK_MODULE}:ProfilingChunkScheduler"
JOB_QUEUE = f"{JOB_MODULE}:BatchJobAwareRequestQueue"
MLA, SFA = "vllm_ascend.attention.mla_v1:AscendMLAImpl", "vllm_ascend.attention.sfa_v1:AscendSFAImpl"
FUSE = "_process_weights_for_fused"

_BALANCE, _PROFILING_CHUNK = (
    mentions(module, "_preempt_request") & ~mentions(module, "drop_stale_output")
    for module in (BALANCE_MODULE, PROFILING_CHUNK_MODULE)
)
PREEMPTS_WITHOUT_THE_FIX = _BALANCE | _PROFILING_CHUNK
OLD_BALANCE = mentions(f"{BALANCE}.schedule", "finished_recving_kv_req_ids") & (
    defines(f"{SCHEDULER}.skipped_waiting") & ~mentions(BALANCE, "skipped_waiting")
)
OLD_DYNAMIC = mentions(f"{DYNAMIC}.schedule", "allocate_slots") & ~mentions(DYNAMIC, "_preempt_request")
KEEPS_RECOMPUTED = (
    mentions(f"{RECOMPUTE}.schedule", "RecomputeReqInfo")
    & ~mentions(f"{RECOMPUTE}.schedule", "finish_requests")
    & ~defines(f"{RECOMPUTE}._finish_recomputed_request")
)
PADS = mentions(f"{RECOMPUTE}.add_request", "is_mtp_kv_consumer")
SKIPS_STATES = mentions(f"{RECOMPUTE}.schedule", PER_GROUP) & release(VLLM, "<0.24")
COUNTS_BLOCKS = mentions(f"{RECOMPUTE}._update_waiting_for_remote_kv", "get_block_ids")
COPIES_ARE_BEHIND = OLD_BALANCE | OLD_DYNAMIC | KEEPS_RECOMPUTED | PADS | SKIPS_STATES | COUNTS_BLOCKS
HAS_BACKPORT = defines(BACKPORT_MODULE)


def lacks_its_config(connector: str) -> Sign:
    init = f"{connector}.__init__"
    return defines(init) & ~mentions(init, "super") & ~mentions(init, "_kv_transfer_config")


def _sfa_asks_for_a_decode(before: str) -> Sign:
    """Whether an `if` of SFA's forward pass tests the kind of step, and mentions `before`."""
    address = f"{SFA}.forward"

    def holds(build: Build) -> bool:
        forward = build.source.find(address)
        branches = [node for node in ast.walk(forward) if isinstance(node, ast.If)] if forward else []
        return any(
            "attn_state" in (test := ast.unparse(node.test)) and before in test + ast.unparse(node.body[0])
            for node in branches
        )

    return Sign(holds, (address,))


FUSES_BOTH_KINDS = defines(f"{MLA}.{FUSE}")
# In other releases, SFA's fused operators run a prefill too.
ONLY_DECODES = _sfa_asks_for_a_decode("PreprocessType.NATIVE")
PROLOG_ONLY_DECODES = ONLY_DECODES | _sfa_asks_for_a_decode("enable_sfa_prolog_v3")
