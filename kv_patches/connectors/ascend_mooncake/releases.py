"""What differs between releases of vllm-ascend, each under one name.

Every name that is probed here is a seam, so a rename stops start-up.
"""

import ast
import sys
from collections.abc import Sequence
from typing import Any

from kv_patches.connectors.ascend_mooncake.protocols import CacheSpec, ConnectorWorker, ReqMeta
from kv_patches.runtime import ASCEND, VLLM, Sign, defines, mentions, release
from kv_patches.runtime.build import Build

FOLDER = "vllm_ascend.distributed.kv_transfer.kv_p2p"
MODULE, HYBRID = f"{FOLDER}.mooncake_connector", f"{FOLDER}.mooncake_hybrid_connector"
LAYERWISE = f"{FOLDER}.mooncake_layerwise_connector"
PULL, PULL_HALF = f"{FOLDER}.mooncake.connector", f"{FOLDER}.mooncake.pull_scheduler"
PULL_METADATA, PULL_WORKER = f"{FOLDER}.mooncake.metadata", f"{FOLDER}.mooncake.pull_worker"
D2RH = f"{FOLDER}.mooncake_d2rh_connector"
_THREAD = f"{MODULE}:KVCacheRecvingThread"
_SPECS = "vllm.v1.kv_cache_interface"
_ASCEND_SPECS = "vllm_ascend.core.kv_cache_interface"
_FROM_0_26, FROM_0_35 = release(ASCEND, ">=0.26"), release(ASCEND, ">=0.35")
_OWN_SLOTS = "transfer_groups_need_independent_block_ids"

HAS_HYBRID = defines(HYBRID) | release(ASCEND, ">=0.20")
HAS_PULL = defines(PULL) | release(ASCEND, ">=0.28")
HAS_PUSH = defines(f"{FOLDER}.mooncake.push_scheduler") | FROM_0_35
PULL_ENDS_EACH_LOAD = defines(f"{PULL_WORKER}:MooncakePullRecvingThread._finish_request") | FROM_0_35
PULL_HIDES_FAILURES = ~defines(f"{PULL_WORKER}:MooncakePullConnectorWorker.get_transfer_results")
"""Before 0.30 it reports a failed load by its blocks, and not at all with several cache groups."""
HAS_D2RH = defines(D2RH) | release(ASCEND, ">=0.29")
D2RH_CLASS_IS_RENAMED = defines(f"{D2RH}:MooncakeD2RHConnectorV1.__init__")
SORTS_DCP_RANKS = mentions("vllm.distributed.parallel_state:initialize_model_parallel", "sorted")
"""From vLLM 0.34, the ranks of a DCP group that spans TP and PCP are numbered along TP first."""
HAS_FLAT_THREAD = defines(f"{_THREAD}._transfer_kv_cache") & ~defines(f"{MODULE}:GroupPull")
_HAS_SHARED_SLOTS = ~HAS_FLAT_THREAD & ~defines(f"{MODULE}:{_OWN_SLOTS}")
FORGETS_REJECTIONS = (HAS_FLAT_THREAD | _HAS_SHARED_SLOTS) & ~mentions(
    f"{MODULE}:MooncakeConnectorScheduler.request_finished", "_reqs_need_recv"
)
HYBRID_FORGETS = ~mentions(
    f"{HYBRID}:MooncakeConnectorScheduler.request_finished_all_groups", "_reqs_need_recv"
)
PULL_FORGETS = defines(PULL_HALF) & ~mentions(
    f"{PULL_HALF}:MooncakePullConnectorScheduler.request_finished", "_recving_thread"
)
UNSUPPORTED = {
    "this release candidate's receiving thread maps blocks to kernel blocks itself, so it takes no plan": (
        release(ASCEND, "<0.23") & ~HAS_FLAT_THREAD & ~defines(f"{MODULE}:ReqMeta.remote_block_size")
    )
}

_ADD_REQUEST = (
    "KVCacheRecvingThread.add_request(request_id, remote_request_id, local_block_ids, remote_block_ids, "
    "group_pulls, remote_engine_id, remote_host, remote_handshake_port, remote_block_size, "
    "remote_port_send_num, num_computed_tokens, all_task_done, {}local_block_ids_replicate_k, "
    "remote_block_ids_replicate_k)"
)
GROUPED_SEAMS = (
    f"{_ADD_REQUEST.format('shard_idx, ')} | {_ADD_REQUEST.format('')}",
    "MooncakeConnectorWorker._get_selected_pcp_rank(req_id, pcp_size)"
    " | MooncakeConnectorWorker._get_cp_shard_pulls",
    "MooncakeConnectorWorker.get_transfer_results() | KVCacheRecvingThread._clear_failed_recv_request",
    f"{_SPECS}:MLAAttentionSpec.compress_ratio | {_SPECS}:AttentionSpec.tokens_per_state",
    f"{_OWN_SLOTS}(kv_group2layeridx, block_size_scale)"
    " | KVCacheRecvingThread.enable_sfa_dcp_replicated_indexer",
)
PROBED = {
    _OWN_SLOTS: _FROM_0_26,
    f"{_THREAD}._reformat_pending_kv_caches": mentions(f"{_THREAD}.add_request", "shard_idx"),
    f"{_THREAD}.block_size_scale": _HAS_SHARED_SLOTS,
    "MooncakeConnectorScheduler.kv_cache_groups": _HAS_SHARED_SLOTS,
    f"{_ASCEND_SPECS}:AscendMLAAttentionSpec.sparse_head_dim": release(ASCEND, "==0.23.*"),
    "ReqMeta.do_virtual": release(ASCEND, ">=0.27.1"),
    "ReqMeta.remote_group_page_tokens": FROM_0_35,
    "GroupTransferInfo.dcp_sharded": FROM_0_35,
    f"{_ASCEND_SPECS}:AscendSFAIndexerCacheSpec.indexer_cp_size": FROM_0_35,
    f"{_SPECS}:MambaSpec.tp_replicated": release(VLLM, ">=0.35"),
    f"{_SPECS}:KVCacheGroup.manager_cls": release(VLLM, ">=0.35"),
}
"""The names that the planner's adapter probes, each with the builds that must have it."""

# The values at which the rules in `layout` hold.
_PLAIN_ROWS = {"compress_ratio": 1, "tokens_per_state": 1, "indexer_cp_size": 1}
_PLAIN_STATE = {"tp_replicated": False}


def is_another_connector(instance: object) -> bool:
    """vllm-ascend derives connectors that stage KV elsewhere, and the planner does not know their memory."""
    modules = {cls.__module__ for cls in type(instance).__mro__}
    return sum(module.startswith("vllm_ascend.") for module in modules) > 1


def stages_kv(connector: object) -> bool:
    """Whether this is the D2RH connector, which starts to read as soon as it is asked about a request."""
    return any(cls.__module__ == D2RH for cls in type(connector).__mro__)


def window_of(manager: Any) -> int:
    """From vLLM 0.35 a sliding window's manager keeps the size in its config."""
    return int(
        (manager.manager_config.params if hasattr(manager, "manager_config") else manager).sliding_window
    )


def pairs_windows_from_start(half: object) -> bool:
    """From 0.35, `MooncakeConnectorV1` pairs a sliding window's blocks by position, as the others do."""
    is_v1 = any(cls.__module__ == MODULE for cls in type(half).__mro__)
    return is_v1 and "remote_group_first_pages" not in sys.modules[MODULE].ReqMeta.__annotations__


def prefill_page(hand_off: dict[str, object], group: int, otherwise: int) -> int:
    """The tokens in a block of that cache group, which a prefill server names from 0.35."""
    sizes = hand_off.get("remote_group_page_tokens")
    named = sizes[group] if isinstance(sizes, list | tuple) and group < len(sizes) else None
    return named if type(named) is int and named > 0 else otherwise


def pull_holds(sender: Any, request_id: str) -> bool:
    """From 0.35 a heartbeat moves a request to a second list."""
    with sender.state_lock:
        return request_id in sender.delayed_free_requests or request_id in getattr(
            sender, "renewed_requests", ()
        )


def reads_nz(config: Any) -> bool:
    """Whether a layer follows `enable_kv_nz`. Only MLA's do, and a quantized cache has its own format."""
    layers = config.compilation_config.static_forward_context.values()
    kernels = (getattr(layer, "impl", None) for layer in layers)
    return any(
        getattr(each, "enable_kv_nz", False) and not getattr(each, "fa_quant_layer", False)
        for each in kernels
    )


def has_flat_thread(worker: ConnectorWorker) -> bool:
    return not hasattr(worker.kv_recv_thread, "_transfer_kv_cache_all_groups")


def no_blocks(scheduler: object) -> tuple[Sequence[object], ...]:
    """The block ids in the scheduler half's note of a load of nothing. From 0.21 they are by cache group."""
    cache_groups = getattr(scheduler, "kv_cache_groups", None)
    return ([],) if cache_groups is None else (tuple([] for _ in cache_groups),) * 2


def has_virtual_loads(module: str) -> bool:
    return hasattr(sys.modules[module].ReqMeta, "do_virtual")


def lease_duration(pull_half: object) -> int | None:
    """From 0.35, the two sides of the pull connector must agree on it."""
    return getattr(pull_half, "_kv_lease_duration", None)


def has_slot_for_each_group(worker: ConnectorWorker) -> bool:
    """From 0.26, a task can have rows for each transfer group, and not just for each block table."""
    ask = vars(sys.modules[MODULE]).get(_OWN_SLOTS)
    return ask is not None and ask(worker.kv_group2layeridx, worker.block_size_scale)


def indexer_is_in_attention_layers() -> bool:
    """Whether the thread reads the indexer as more tensors of the attention layers, as up to 0.25."""
    return _OWN_SLOTS not in vars(sys.modules[MODULE])


def joins_heads_last(thread: object) -> bool:
    """Some release candidates do it after one read, while the reads of other heads may still run."""
    return hasattr(thread, "_reformat_pending_kv_caches")


def can_split_state(worker: ConnectorWorker) -> bool:
    """Whether the thread can split Mamba state between ranks. Up to 0.25 it can only for GDN layers."""
    if not indexer_is_in_attention_layers():
        return True
    return "linear_key_head_dim" in dir(worker.vllm_config.model_config.hf_text_config)


def rank_choice_arguments(worker: ConnectorWorker, heads: int, tp: int) -> tuple[int | None, ...]:
    """The arguments of `_get_remote_ranks_for_req` after the id. Only a hybrid model chooses by group.

    Any number of pulls names the same ranks in the same order, and `tp` pulls do so in the fewest lists.
    """
    if has_flat_thread(worker):
        return (tp,)
    return (tp, heads, tp, False) if worker._is_hma_required else (tp, None, tp)


def dcp_spans_pcp(worker: ConnectorWorker) -> bool:
    """Whether PCP ranks are replicas that DCP spans, as from 0.28. Before, KV is sharded over them."""
    return hasattr(worker, "_get_selected_pcp_rank")


def unawaited_task_options(worker: ConnectorWorker) -> dict[str, bool]:
    """The options that, from 0.35, mark a task that no request waits for."""
    return {"awaiting_kvs": False} if hasattr(worker, "get_transfer_results") else {}


def is_virtual(meta: ReqMeta) -> bool:
    """Whether the request is virtual (from 0.27), and so has no prefill server."""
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
    """The name of a group's manager unless it is full attention. From vLLM 0.35 only that shows a window."""
    manager = getattr(cache_group, "manager_cls", None)
    return None if manager is None or manager.__name__ == "FullAttentionManager" else manager.__name__


def packs_rotary_part(spec: CacheSpec) -> bool:
    """Whether a sparse layer's rotary part has no tensor of its own, which is possible up to 0.23."""
    dimensions = getattr(spec, "sparse_head_dim", None)
    return bool(dimensions and not dimensions[1])


def lacks(module: str, name: str) -> Sign:
    return ~mentions(module, name)


def layerwise_has(cut: str) -> Sign:
    """From 0.23 the layerwise connector cuts a hybrid model's prompt too, with this method."""
    return defines(f"{LAYERWISE}:MooncakeLayerwiseConnectorScheduler.{cut}") | release(ASCEND, ">=0.23")


# How a step is split into decodes and prefills under DCP.
QUESTION = "is_pd_decode_recompute_scheduler_enabled"
SPLIT = "vllm_ascend.attention.utils"
ATTENTION = "vllm_ascend.attention.context_parallel.attention_cp"
MLA = "vllm_ascend.attention.mla_v1"
SFA = "vllm_ascend.attention.context_parallel.sfa_cp"
PCP_MANAGER, DCP_MANAGER = (
    "vllm_ascend.worker.pcp_utils:PCPManager",
    "vllm_ascend.worker.dcp_utils:DCPManager",
)
CLASSIFY = "classify_decode_request_mask"


def _falls_back_to_ascend_config(build: Build) -> bool:
    question = build.source.find(f"vllm_ascend.utils:{QUESTION}")
    return question is not None and "get_ascend_config().vllm_config" in ast.unparse(question)


# Later releases have no DCP builder for plain attention.
_BUILDERS_PASS_CONFIG = (
    mentions(MLA, QUESTION) & mentions(SFA, QUESTION) & (mentions(ATTENTION, QUESTION) | ~defines(ATTENTION))
)
LOSES_CONFIG = ~Sign(_falls_back_to_ascend_config) & ~_BUILDERS_PASS_CONFIG
HAS_PCP_MANAGER = release(ASCEND, "<0.25")
HAS_DCP_MANAGER = ~HAS_PCP_MANAGER & (defines(f"{DCP_MANAGER}.{CLASSIFY}") | release(ASCEND, "<0.31"))
