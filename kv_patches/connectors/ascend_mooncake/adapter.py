"""What the package wraps in `MooncakeConnectorV1`, the pull connector, and DCP's metadata builders."""

from collections.abc import Callable
from typing import Any

from kv_patches.connectors.ascend_mooncake import (
    done_signals,
    flat_thread,
    grouped_thread,
    hold_answers,
    leases,
    mamba_prompts,
    nz_caches,
    parameters,
    params,
    pull_leases,
    puller,
    rejections,
    releases,
    windows,
)
from kv_patches.connectors.ascend_mooncake import short_recompute as short
from kv_patches.connectors.ascend_mooncake.protocols import ReqMeta
from kv_patches.connectors.ascend_mooncake.puller import SCOPES, Scope
from kv_patches.connectors.ascend_mooncake.windows import PulledWindows
from kv_patches.engine.addresses import REQUEST
from kv_patches.engine.targets import SCHEDULER
from kv_patches.runtime import Row, Sign, Target, members
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler.adapter import step_rows
from kv_patches.transfer import ascend_timeouts, load_failures, targets
from kv_patches.transfer.checksum.adapter import checksum_rows
from kv_patches.transfer.handoff.adapter import gate_rows
from kv_patches.transfer.mamba_prompts import row as cut_row
from kv_patches.transfer.releases import defines_groups

MAPPING = ("dcp.block-mapping", "dcp.tp-mapping")
PARAMETERS, LEASES, MAMBA = parameters.PATCH, leases.PATCH, mamba_prompts.PATCH
SOCKETS = (
    "vllm.utils.network_utils:make_zmq_path(scheme, host, port)",
    "vllm.utils.network_utils:make_zmq_socket(ctx, path, socket_type, bind, identity, linger, ...)",
)

MODULE, CONNECTOR = Target(releases.MODULE), Target(f"{releases.MODULE}:MooncakeConnector")
HALF, WORKER, STEP = (Target(CONNECTOR.address + part) for part in ("Scheduler", "Worker", "Metadata"))
THREAD = Target(f"{releases.MODULE}:KVCacheRecvingThread")
PULL = Target(f"{releases.PULL}:MooncakePullConnector", releases.HAS_PULL)
PULL_HALF = Target(f"{releases.PULL_HALF}:MooncakePullConnectorScheduler", releases.HAS_PULL)
PULL_SENDER = Target(f"{releases.PULL_HALF}:MooncakeSchedulerSendingThread", releases.HAS_PULL)
PULL_READER = Target(f"{releases.PULL_WORKER}:MooncakePullRecvingThread", releases.HAS_PULL)
D2RH = (
    Target(f"{releases.D2RH}:MooncakeD2RHConnectorV1", releases.D2RH_CLASS_IS_RENAMED),
    Target(f"{releases.D2RH}:MooncakeConnector", releases.HAS_D2RH & ~releases.D2RH_CLASS_IS_RENAMED),
)
_COUNT_TOKENS = HALF.seam("_state_prefill_token_count(num_prompt_tokens)")
FLAT, GROUPED = releases.HAS_FLAT_THREAD, ~releases.HAS_FLAT_THREAD
_ADD_LOAD = "add_new_req(request_id, local_block_ids, num_external_tokens, kv_transfer_params, ...)"
_GET_SOCKET = "_get_remote_socket(remote_host, remote_handshake_port)"


def lease_rows(module: str, when: Sign = ALWAYS) -> tuple[Row, ...]:
    """The hybrid connector has threads of the same form."""
    names = "KVCacheRecvingThread", "KVCacheSendingThread", "KVCacheTaskTracker"
    reader, sender, tracker = (Target(f"{module}:{name}", when) for name in names)
    memory = "MooncakeAgentMetadata.te_rpc_port", "MooncakeAgentMetadata.kv_caches_base_addr"
    return (
        reader.wrap("_handle_request(req_meta)", leases.check_holds, LEASES, uses=SOCKETS),
        reader.used(LEASES, uses=("engine", "local_engine_id", "kv_caches_base_addr", "remote_te_port")),
        sender.wrap("run_busy_loop(sock)", hold_answers.listen, LEASES, uses=["metadata"]),
        sender.wrap("get_and_clear_finished_requests()", hold_answers.report, LEASES, uses=["task_tracker"]),
        sender.wrap("add_delayed_request(request_id, delay_start_time)", hold_answers.hold_from_now, LEASES),
        tracker.wrap("add_not_transfer_request(request_id)", hold_answers.leave_to_others, LEASES),
        tracker.used(LEASES, uses=("reqs_to_process", "finished_requests", "done_task_lock")),
        Target(module, when).used(LEASES, uses=("GET_META_MSG", *memory)),
    )


def halves_of(connector: Target, address: str, when: Sign = ALWAYS) -> Target:
    """The scheduler halves of a scheduler's connectors of that class. A rule gets the scheduler too."""

    def find(scheduler: Any) -> list[object]:
        found: list[Any] = targets.instances_in(scheduler.connector, connector)
        return [each.connector_scheduler for each in found]

    return Target(address, connector.when & when, inside=(SCHEDULER, find))


def window_rows(connector: Target) -> tuple[Row, ...]:
    """They go below the gate's, which checks the hand-off as it came."""
    has_groups = defines_groups(connector)
    rules: dict[str, Callable[..., object]] = {
        "get_num_new_matched_tokens(request, num_computed_tokens)": PulledWindows.match,
        "update_state_after_alloc(request, blocks, num_external_tokens)": PulledWindows.on_alloc,
        "request_finished_all_groups(request, ...)": PulledWindows.hand_off,
    }
    target = targets.in_scheduler(connector)
    return tuple(
        target.each(
            seam,
            method,
            "worker.window-hand-off",
            rule=windows.of_connector,
            uses=windows.SEAMS,
            when=has_groups,
        )
        for seam, method in rules.items()
    )


def nz_row(worker: Target, rule: Callable[..., None] = nz_caches.refuse, when: Sign = ALWAYS) -> Row:
    kernel = members("vllm_ascend.attention.mla_v1:AscendMLAImpl", "enable_kv_nz", "fa_quant_layer")
    layers = "vllm.config.compilation:CompilationConfig.static_forward_context"
    uses = (*kernel, layers, "vllm.model_executor.layers.attention.mla_attention:MLAAttention.impl")
    return worker.wrap("register_kv_caches(kv_caches)", rule, PARAMETERS, uses=uses, when=when)


def _builder(module: str, name: str, seam: str) -> Row:
    uses = "vllm_config", "vllm.config.parallel:ParallelConfig.decode_context_parallel_size"
    builder = Target(
        f"{module}:{name}MetadataBuilder", releases.LOSES_CONFIG & releases.lacks(module, releases.QUESTION)
    )
    return builder.wrap(seam, short.split_with_config, short.PATCH, uses=uses)


def _manager_rows(manager: Target) -> tuple[Row, ...]:
    seam = f"{releases.CLASSIFY}(num_scheduled_tokens, num_computed_tokens, num_prompt_tokens, ...)"
    uses = "vllm_config", "decode_threshold", "pd_decode_recompute_scheduler_enabled"
    return (
        manager.wrap(seam, short.count_as_builders_do, short.PATCH, uses=uses),
        manager.wrap(
            seam, short.note_recomputation, short.PATCH, uses=["use_sparse"], when=releases.LOSES_CONFIG
        ),
    )


_PLANNER_USES = (
    *(
        f"ReqMeta.{name}"
        for name in (*params.ADDRESS, "remote_dcp_size", "remote_pcp_size", "num_prompt_blocks")
    ),
    *map(STEP.seam, ("requests", "reqs_in_batch", "requests_to_send")),
    *map(WORKER.seam, ("vllm_config", "kv_caches", "kv_recv_thread", "block_size", "use_sparse")),
    *map(WORKER.seam, ("tp_rank", "tp_size", "dcp_size", "pcp_size", "pcp_rank")),
    *map(WORKER.seam, ("_prefill_tp_size", "_prefill_pp_size", "_decode_tp_size")),
    WORKER.seam(
        "_get_remote_host_info_by_port(base_port, remote_handshake_port, remote_host, remote_engine_id, "
        "remote_multi_nodes_meta_mapping)"
    ),
    THREAD.seam("task_tracker"),
    "KVCacheTaskTracker.reqs_to_process",
    "KVCacheTaskTracker.update_done_task_count(request_id)",
    f"{REQUEST}.kv_transfer_params",
)
_FLAT_USES = (
    *map(
        WORKER.seam,
        ("_get_remote_ranks_for_req(req_id, prefill_tp_size)", "block_len", "num_key_value_heads"),
    ),
    "add_request(request_id, remote_request_id, local_block_ids, remote_block_ids, remote_engine_id, "
    "remote_host, remote_handshake_port, offset, tp_num_need_pulls, remote_port_send_num, all_task_done)",
    "remote_poller",
    "vllm.config.model:ModelConfig.is_deepseek_mla",
)
_GROUPED_USES = (
    *map(
        WORKER.seam, ("_get_layer_spec(layer_name)", "_get_attention_group_num_key_value_heads(group_spec)")
    ),
    WORKER.seam(
        "_get_remote_ranks_for_req(req_id, prefill_tp_size, num_key_value_heads, tp_num_need_pulls, use_mla)"
    ),
    *map(WORKER.seam, ("kv_cache_config", "_is_hma_required", "kv_group2layeridx", "block_size_scale")),
    *map(WORKER.seam, ("block_shape_per_addr", "block_len_per_addr", "block_stride_per_addr")),
    *map(
        THREAD.seam,
        ("tp_rank", "is_hma_required", "block_size", "kv_group2layeridx", "block_stride_per_addr"),
    ),
    *map(THREAD.seam, ("_get_remote_metadata(remote_host, remote_handshake_port)", "remote_metadata_lock")),
    *map(THREAD.seam, ("kv_caches_base_addr", "remote_block_size_scale", "remote_block_stride_per_addr")),
    *(f"ReqMeta.{name}" for name in ReqMeta.__annotations__),
    *releases.GROUPED_SEAMS,
    "GroupPull.is_group_transfer_end",
    "vllm.v1.kv_cache_interface:KVCacheConfig.needs_kv_cache_zeroing",
)

ROWS = (
    *checksum_rows(CONNECTOR),
    *checksum_rows(PULL),
    # The connector. The gate comes first, since it hides a hand-off that is refused.
    *gate_rows(
        CONNECTOR, parameters.gate_of, PARAMETERS, uses=[*map(HALF.seam, ("vllm_config", "block_size"))]
    ),
    cut_row(CONNECTOR, HALF, "need_truncate", mamba_prompts.CUT, MAMBA, when=~mamba_prompts.V1_IS_FIXED),
    *window_rows(CONNECTOR),
    *load_failures.rows(CONNECTOR, *MAPPING),
    MODULE.used(PARAMETERS, uses=["ReqMeta.do_virtual"], when=releases.FROM_0_35),
    # Its scheduler half, and a step's metadata.
    HALF.wrap(
        "get_num_new_matched_tokens(request, num_computed_tokens)", flat_thread.note_hit, *MAPPING, when=FLAT
    ),
    HALF.wrap("update_state_after_alloc(request, blocks, num_external_tokens)", params.pass_on, *MAPPING),
    HALF.wrap(
        "request_finished(request, ...)", rejections.release, *MAPPING, when=releases.FORGETS_REJECTIONS
    ),
    HALF.used(*MAPPING, uses=("_reqs_need_recv", "vllm_config")),
    STEP.wrap(_ADD_LOAD, flat_thread.send_hit, *MAPPING, when=FLAT),
    STEP.wrap(_ADD_LOAD, params.allow_missing, *MAPPING),
    # Its worker. The two mapping patches share the planner, each for its scope.
    WORKER.imported(lambda _: SCOPES.add(Scope.DCP), MAPPING[0]),
    WORKER.imported(lambda _: SCOPES.add(Scope.NO_DCP), MAPPING[1]),
    WORKER.imported(lambda _: puller.number_along_tp(), *MAPPING, when=releases.SORTS_DCP_RANKS),
    nz_row(WORKER, nz_caches.refuse_with_state, when=GROUPED),
    WORKER.wrap("register_kv_caches(kv_caches)", puller.start_up, *MAPPING),
    WORKER.wrap("start_load_kv(metadata)", puller.start_loads, *MAPPING),
    WORKER.wrap("_build_kv_group2layeridx()", grouped_thread.name_state_groups, *MAPPING, when=GROUPED),
    MODULE.used(*MAPPING, uses=_PLANNER_USES),
    MODULE.used(*MAPPING, uses=_GROUPED_USES, when=GROUPED),
    *(MODULE.used(*MAPPING, uses=[name], when=builds) for name, builds in releases.PROBED.items()),
    ascend_timeouts.row(*MAPPING, LEASES),
    # The worker's threads.
    *lease_rows(releases.MODULE),
    THREAD.wrap(
        "_transfer_kv_cache(req_meta)", flat_thread.report_failure, *MAPPING, uses=_FLAT_USES, when=FLAT
    ),
    THREAD.wrap("_transfer_kv_cache_all_groups(req_meta)", grouped_thread.check_rows, *MAPPING, when=GROUPED),
    THREAD.wrap(
        "_mark_failed_recv_request(request_id, local_block_ids)", grouped_thread.fail, *MAPPING, when=GROUPED
    ),
    THREAD.wrap(_GET_SOCKET, flat_thread.poll_it_alone, *MAPPING, when=FLAT),
    THREAD.wrap(_GET_SOCKET, done_signals.linger_in_the_background, *MAPPING),
    THREAD.wrap(
        "_send_done_signal_to_free_remote_port(request_id, remote_host, remote_port_send_num)",
        done_signals.release_unread_ports,
        *MAPPING,
    ),
    # The pull connector, which `MooncakeConnectorV2` builds.
    *gate_rows(PULL, parameters.pull_gate_of, PARAMETERS, uses=[f"{releases.PULL_METADATA}:ReqMeta"]),
    *window_rows(PULL),
    nz_row(Target(f"{releases.PULL_WORKER}:MooncakePullConnectorWorker", releases.HAS_PULL)),
    PULL_HALF.used(PARAMETERS, uses=["_kv_lease_duration"], when=releases.FROM_0_35),
    PULL_HALF.used(PARAMETERS, LEASES, uses=("vllm_config", "_recving_thread")),
    PULL_HALF.wrap(
        "request_finished(request, ...)", rejections.release_pull, LEASES, when=releases.PULL_FORGETS
    ),
    *step_rows(LEASES, when=releases.HAS_PULL),
    targets.in_scheduler(PULL).built(
        pull_leases.hear_releases, LEASES, uses=[PULL_HALF.seam("_reqs_need_send")]
    ),
    PULL_SENDER.wrap("_run_busy_loop(sock)", pull_leases.listen, LEASES),
    PULL_SENDER.used(LEASES, uses=("state_lock", "delayed_free_requests")),
    PULL_READER.built(
        pull_leases.report_failures,
        LEASES,
        uses=["can_report_invalid_block_ids"],
        when=releases.PULL_HIDES_FAILURES,
    ),
    PULL_READER.wrap(
        "_finish_request(request_id, request, failed)",
        pull_leases.check_hold,
        LEASES,
        uses=[PULL_SENDER.seam("renewed_requests")],
        when=releases.PULL_ENDS_EACH_LOAD,
    ),
    PULL_READER.wrap(
        "_handle_requests(remote_engine_id, remote_host, remote_port, requests)",
        pull_leases.check_holds,
        LEASES,
        when=~releases.PULL_ENDS_EACH_LOAD,
    ),
    # The D2RH connector, which derives from the first and is built without it.
    *(row for each in D2RH for row in gate_rows(each, parameters.gate_of, PARAMETERS, uses=[_COUNT_TOKENS])),
    Target(f"{releases.D2RH}:MooncakeConnectorScheduler", releases.HAS_D2RH).wrap(
        "request_finished(request, ...)",
        rejections.release_unstaged,
        LEASES,
        uses=("_prefill_tp_size", "_prefill_pp_size", f"{releases.MODULE}:DONE_RECVING_MSG"),
    ),
    D2RH[0].built(parameters.keep_cache_config, PARAMETERS, uses=[HALF.seam("kv_cache_config")]),
    # The runner's count of decodes, and the metadata builders.
    *_manager_rows(Target(releases.PCP_MANAGER, releases.HAS_PCP_MANAGER)),
    *_manager_rows(Target(releases.DCP_MANAGER, releases.HAS_DCP_MANAGER)),
    Target(releases.SPLIT, releases.LOSES_CONFIG).wrap(
        f"{releases.QUESTION}(vllm_config)", short.ask_with_config, short.PATCH
    ),
    Target(releases.SPLIT).used(short.PATCH, uses=["split_decodes_and_prefills"]),
    _builder(releases.ATTENTION, "AscendAttentionDCP", "_split_decodes_and_prefills(common_attn_metadata)"),
    _builder(releases.MLA, "AscendMLA", "build(...)"),
    _builder(releases.SFA, "AscendSFADCP", "_build_with_metadata_view(...)"),
)
