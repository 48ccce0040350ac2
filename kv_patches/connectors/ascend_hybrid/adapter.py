"""What the package wraps in `MooncakeHybridConnector`. Most rules are those of `MooncakeConnectorV1`."""

from kv_patches.connectors.ascend_hybrid import failures
from kv_patches.connectors.ascend_mooncake import mamba_prompts, nz_caches, parameters
from kv_patches.connectors.ascend_mooncake.adapter import (
    LEASES,
    MAMBA,
    PARAMETERS,
    halves_of,
    lease_rows,
    nz_row,
    window_rows,
)
from kv_patches.connectors.ascend_mooncake.rejections import AbortedLegs
from kv_patches.connectors.ascend_mooncake.releases import HAS_HYBRID, HYBRID, HYBRID_FORGETS
from kv_patches.runtime import Target
from kv_patches.transfer import ascend_timeouts, load_failures
from kv_patches.transfer.checksum.adapter import checksum_rows
from kv_patches.transfer.handoff.adapter import gate_rows
from kv_patches.transfer.mamba_prompts import row as cut_row

FAILURES = failures.PATCH
CONNECTOR = Target(f"{HYBRID}:MooncakeConnector", HAS_HYBRID)
HALF, WORKER = (Target(CONNECTOR.address + part, HAS_HYBRID) for part in ("Scheduler", "Worker"))
THREAD = Target(f"{HYBRID}:KVCacheRecvingThread", HAS_HYBRID)
_HALVES = halves_of(CONNECTOR, HALF.address, HYBRID_FORGETS)

ROWS = (
    *checksum_rows(CONNECTOR),
    # The gate comes first, since it hides a hand-off that is refused.
    *gate_rows(CONNECTOR, parameters.gate_of, PARAMETERS),
    cut_row(CONNECTOR, HALF, "need_truncate", mamba_prompts.CUT, MAMBA, when=~mamba_prompts.HYBRID_IS_FIXED),
    *window_rows(CONNECTOR),
    *load_failures.rows(CONNECTOR, FAILURES),
    _HALVES.each("get_num_new_matched_tokens(request, ...)", AbortedLegs.match, LEASES, rule=AbortedLegs),
    _HALVES.each("build_connector_meta(...)", AbortedLegs.build, LEASES, rule=AbortedLegs),
    _HALVES.each("request_finished_all_groups(request, ...)", AbortedLegs.finish, LEASES, rule=AbortedLegs),
    HALF.used(PARAMETERS, LEASES, uses=("vllm_config", "block_size", "_reqs_need_recv")),
    nz_row(WORKER, nz_caches.refuse_with_state),
    WORKER.wrap("start_load_kv(metadata)", failures.start_loads, FAILURES, uses=["kv_recv_thread"]),
    ascend_timeouts.row(FAILURES),
    *lease_rows(HYBRID, HAS_HYBRID),
    THREAD.wrap("_transfer_kv_cache(req_meta)", failures.read, FAILURES),
    THREAD.wrap("_transfer_kv_cache_all_groups(req_meta)", failures.read, FAILURES),
)
