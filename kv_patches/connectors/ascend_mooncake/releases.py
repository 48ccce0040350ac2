"""What differs between releases of vllm-ascend, each under one name.

Every name that is probed here is a seam, so a rename stops start-up.
"""

from kv_patches.connectors.ascend_mooncake.protocols import CacheSpec, ConnectorWorker, ReqMeta
from kv_patches.runtime import ASCEND, VLLM, release
from kv_patches.scheduler.releases import expects

MODULE = "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_connector"
_SPECS = "vllm.v1.kv_cache_interface"
_FROM_0_35 = release(ASCEND, ">=0.35")

SEAMS = (
    "MooncakeConnectorWorker._get_selected_pcp_rank(req_id, pcp_size)"
    " | MooncakeConnectorWorker._get_cp_shard_pulls",
    "MooncakeConnectorWorker.get_transfer_results() | KVCacheRecvingThread._clear_failed_recv_request",
    f"{_SPECS}:MLAAttentionSpec.compress_ratio | {_SPECS}:AttentionSpec.tokens_per_state",
)
HOOKS = (
    expects(f"{MODULE}:ReqMeta.do_virtual", where=release(ASCEND, ">=0.27.1")),
    expects(f"{MODULE}:ReqMeta.remote_group_page_tokens", where=_FROM_0_35),
    expects(f"{MODULE}:GroupTransferInfo.dcp_sharded", where=_FROM_0_35),
    expects("vllm_ascend.core.kv_cache_interface:AscendSFAIndexerCacheSpec.indexer_cp_size", _FROM_0_35),
    expects(f"{_SPECS}:MambaSpec.tp_replicated", where=release(VLLM, ">=0.35")),
    expects(f"{_SPECS}:KVCacheGroup.manager_cls", where=release(VLLM, ">=0.35")),
)

# The values at which the rules in `layout` hold.
_PLAIN_ROWS = {"compress_ratio": 1, "tokens_per_state": 1, "indexer_cp_size": 1}
_PLAIN_STATE = {"tp_replicated": False}


def dcp_spans_pcp(worker: ConnectorWorker) -> bool:
    """From 0.28 PCP ranks are replicas, which DCP spans. Before, the connector shards over them."""
    return hasattr(worker, "_get_selected_pcp_rank")


def unawaited_task_options(worker: ConnectorWorker) -> dict[str, bool]:
    """From 0.35 the thread knows tasks that no request waits for."""
    return {"awaiting_kvs": False} if hasattr(worker, "get_transfer_results") else {}


def is_virtual(meta: ReqMeta) -> bool:
    """From 0.27, a virtual request has no prefill server."""
    return getattr(meta, "do_virtual", False)


def prefill_block_sizes(meta: ReqMeta) -> object:
    """From 0.35, a prefill server names each cache group's block size, which may be its own."""
    return getattr(meta, "remote_group_page_tokens", None)


def unusual_field(spec: CacheSpec, is_state: bool) -> str | None:
    """A setting that changes where a cache's data lives, as `name=value`."""
    for field, plain in (_PLAIN_STATE if is_state else _PLAIN_ROWS).items():
        if (value := getattr(spec, field, plain)) != plain:
            return f"{field}={value}"
    return None


def unusual_manager(cache_group: object) -> str | None:
    """From vLLM 0.35, it is the group's manager that makes attention a sliding window."""
    manager = getattr(cache_group, "manager_cls", None)
    return None if manager is None or manager.__name__ == "FullAttentionManager" else manager.__name__
