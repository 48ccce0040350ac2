"""What the package wraps in vLLM's `MooncakeConnector`. On one method, the top row is outermost."""

from functools import partial
from typing import Any

from kv_patches.connectors.mooncake import (
    checksums,
    departures,
    failures,
    late_writes,
    layouts,
    listed_media,
    mamba_prompts,
    messages,
    pairing,
    parameters,
    prefill_legs,
    pulled_prompts,
    pulls,
    releases,
    startup,
)
from kv_patches.connectors.mooncake.departures import Departures
from kv_patches.connectors.mooncake.failures import FailingPulls
from kv_patches.connectors.mooncake.layouts import RankCache
from kv_patches.connectors.mooncake.parameters import MooncakeGate
from kv_patches.connectors.mooncake.prefill_legs import PrefillLegs
from kv_patches.connectors.mooncake.pulled_prompts import HeldPrompts
from kv_patches.connectors.mooncake.pulls import WaitingPulls
from kv_patches.connectors.mooncake.startup import ListenerStart
from kv_patches.engine import added_fields, addresses, children
from kv_patches.engine.targets import SCHEDULER
from kv_patches.runtime import Target, members, state_of
from kv_patches.transfer import abandoned_loads, load_failures
from kv_patches.transfer import mamba_prompts as prompt_cut
from kv_patches.transfer.checksum import checks
from kv_patches.transfer.checksum.adapter import checksum_rows
from kv_patches.transfer.handoff.adapter import gate_rows
from kv_patches.transfer.handoff.gate import is_gated

FAILURES, PULLS, LAYOUTS, PAIRING = failures.PATCH, pulls.PATCH, layouts.PATCH, pairing.PATCH
PARAMETERS, STARTUP, CHECKSUM = parameters.PATCH, startup.PATCH, checks.PATCH

MODULE, WORKER, HALF = Target(releases.MODULE), Target(releases.WORKER), Target(releases.HALF)
CONNECTOR, BOOTSTRAP = Target(releases.CONNECTOR), Target(releases.BOOTSTRAP)


def _sends(half: Any) -> bool:
    return not half.is_kv_consumer


def _receives(half: Any) -> bool:
    """0.36's `MooncakePullConnector` has a subclass of the worker, which reports its own failures."""
    return not (half.is_kv_producer or releases.reads_by_itself(half))


def _serves_pulls(worker: Any) -> bool:
    return _sends(worker) and not (releases.is_layerwise(worker) or releases.reads_by_itself(worker))


def _has_media(connector: Any) -> bool:
    return bool(connector._vllm_config.model_config.is_multimodal_model)


def _in(name: str, *names: str) -> tuple[str, ...]:
    return members(f"{releases.MODULE}:{name}", *names)


_sender, _receiver = partial(WORKER.each, only_if=_sends), partial(WORKER.each, only_if=_receives)
_waiting = partial(WORKER.each, rule=WaitingPulls, only_if=_serves_pulls)
_failing, _cache = partial(_receiver, rule=FailingPulls), partial(_sender, rule=RankCache)
_starting = partial(_sender, rule=ListenerStart, when=~releases.BOUNDS_REGISTRATION)
_gate = partial(CONNECTOR.each, rule=MooncakeGate, only_if=is_gated)
_legs = partial(HALF.each, rule=PrefillLegs, only_if=_sends)

_SEND, _STEP = "send_kv_to_decode(identity, sock, meta)", "start_load_kv(metadata)"
_REPORT, _PLAN = "update_connector_output(connector_output)", "build_connector_meta(scheduler_output)"
_ANSWER = "process_pulling_result(response, pull_metas)"
_REGIONS = "_get_transfer_regions(base_addrs, block_lens, kv_block_lens"

_SCHEDULER_SIDE = (
    SCHEDULER.each(
        "add_request(request)",
        prefill_legs.add_request,
        PULLS,
        only_if=prefill_legs.of_scheduler,
        uses=(CONNECTOR.seam("connector_scheduler"), *children.CHILDREN_SEAMS),
    ),
    # A load that is abandoned is hidden from the hand-off check, and the cut sees only what that lets by.
    *abandoned_loads.rows(CONNECTOR, FAILURES),
    CONNECTOR.each(_REPORT, listed_media.tell_scheduler, PARAMETERS, only_if=_has_media),
    *gate_rows(CONNECTOR, MooncakeGate, PARAMETERS),
    _gate(_REPORT, MooncakeGate.on_report, PARAMETERS),
    _gate(_PLAN, MooncakeGate.tell_workers, PARAMETERS),
    prompt_cut.row(CONNECTOR, HALF, "_has_mamba", mamba_prompts.CUT, mamba_prompts.PATCH),
    _legs("request_finished(request, ...)", PrefillLegs.finish, PULLS),
    _legs(_PLAN, PrefillLegs.tell_workers, PULLS),
    HALF.each(_PLAN, departures.tell_workers, FAILURES, only_if=_receives),
)

_BOTH_WORKERS = (
    WORKER.built(messages.extend, PULLS, LAYOUTS, CHECKSUM),
    WORKER.built(lambda worker: state_of(worker, layouts.has_several_heads), PARAMETERS, LAYOUTS),
    WORKER.built(messages.in_each_pull(added_fields.PROMPT, pulled_prompts.needs), PARAMETERS),
    WORKER.built(messages.in_each_pull(added_fields.SHARDING, pairing.sharding), PAIRING),
    WORKER.built(
        messages.in_each_pull(releases.PP_SIZE, layouts.stages), LAYOUTS, when=releases.LACKS_STAGES
    ),
    _waiting(_STEP, WaitingPulls.start_step, PULLS),
    _receiver(_STEP, pulled_prompts.start_step, PARAMETERS),
    _receiver(_STEP, Departures.start_step, FAILURES, rule=Departures),
)

_PREFILL_WORKER = (
    BOOTSTRAP.wrap("start(...)", startup.start_server, STARTUP, uses=("server_thread", "port")),
    BOOTSTRAP.wrap(
        "register_worker(payload)",
        startup.accept_again,
        STARTUP,
        uses=(
            "workers",
            *members(f"{releases.UTILS}:EngineEntry", "engine_id", "worker_addr"),
            *members(
                f"{releases.UTILS}:RegisterWorkerPayload",
                "engine_id",
                "dp_rank",
                "tp_rank",
                "pp_rank",
                "addr",
            ),
        ),
        when=~releases.BOUNDS_REGISTRATION,
    ),
    MODULE.wrap(
        "get_mooncake_bootstrap_addr(vllm_config)",
        startup.find_first_node,
        STARTUP,
        uses=members(
            "vllm.config.parallel:ParallelConfig", "nnodes_within_dp", "local_engines_only", "master_addr"
        ),
        when=~releases.SPANS_NODES,
    ),
    _starting("register_kv_caches(...)", ListenerStart.register_caches, STARTUP),
    _starting("register_worker_with_bootstrap()", ListenerStart.register, STARTUP),
    _starting("_mooncake_sender_listener(ready_event)", ListenerStart.listen, STARTUP),
    _waiting("_mooncake_sender_listener(...)", WaitingPulls.listen, PULLS),
    # The fingerprints come once for each step, and `WaitingPulls` passes its requests on one by one.
    _sender("record_send_reqs(metadata)", HeldPrompts.record, PARAMETERS, rule=HeldPrompts),
    _waiting("record_send_reqs(metadata)", WaitingPulls.record, PULLS),
    # The rules below the first run in the pull's own task, and see only its requests that are ready.
    _waiting(_SEND, WaitingPulls.take, PULLS),
    _sender(_SEND, messages.amend_answers, PAIRING, LAYOUTS, PARAMETERS, CHECKSUM),
    _sender(_SEND, pairing.check, PAIRING),
    _cache(_SEND, RankCache.check, LAYOUTS),
    _sender(
        "_build_transfer_params(ready_reqs, agent_meta, ...)",
        HeldPrompts.compare,
        PARAMETERS,
        rule=HeldPrompts,
    ),
    _sender("_build_transfer_params(ready_reqs, ...)", checksums.attach, CHECKSUM),
    _cache(
        "_build_transfer_params(ready_reqs, agent_meta, ...)",
        RankCache.name_kernel_blocks,
        LAYOUTS,
        uses=("device_kv_caches", "kv_cache_config", *_in("SendBlockMeta", "local_block_ids")),
        when=releases.MISTAKES_KERNEL_BLOCKS,
    ),
    MODULE.wrap(
        "_validate_asymmetric_region_lengths(local_regions, remote_regions, ...)",
        layouts.refuse_larger_pages,
        LAYOUTS,
        uses=["TransferRegion.kv_block_len"],
    ),
    MODULE.wrap(
        "_validate_asymmetric_region_lengths(local_regions, remote_regions, local_tp_size, remote_tp_size, "
        "producer_cache_replicated)",
        layouts.check_lengths,
        LAYOUTS,
        when=~releases.MAPS_HEADS,
    ),
    _cache(
        "_get_sender_transfer_plan(local_kv_block_len, remote_kv_block_len, remote_tp_rank, remote_tp_size)",
        RankCache.plan_heads,
        LAYOUTS,
        when=~releases.MAPS_HEADS,
    ),
    MODULE.wrap(
        "_align_transfer_regions(local_regions, remote_regions)",
        layouts.align_shared_layers,
        LAYOUTS,
        uses=("TransferRegion.layer_name", WORKER.seam("pp_size")),
        when=releases.LACKS_STAGES,
    ),
    _cache(
        "resolve_need_send(send_meta, ...)", RankCache.await_each_stage, LAYOUTS, when=releases.LACKS_STAGES
    ),
    _cache(f"{_REGIONS}, ...)", RankCache.keep_within_blocks, LAYOUTS, when=releases.OVERRUNS_KERNEL_BLOCKS),
    _cache(
        f"{_REGIONS}, layer_names, layer_indices, group_indices)",
        RankCache.keep_own_layers,
        LAYOUTS,
        when=releases.LOOKS_UP_OTHER_LAYERS,
    ),
)

_DECODE_WORKER = (
    WORKER.wrap("__init__(vllm_config, ...)", late_writes.make_engine_replaceable, FAILURES),
    _failing("handle_new_engine_id(remote_engine_id, pull_metas)", FailingPulls.find_engine, FAILURES),
    _failing("receive_kv(remote_engine_id, pull_metas)", FailingPulls.start_pulls, FAILURES),
    _failing("receive_kv_from_single_worker(worker_addr, pull_metas)", FailingPulls.ask_worker, FAILURES),
    MODULE.wrap("make_zmq_socket", failures.watch_connection, FAILURES),
    _receiver(_ANSWER, checksums.read_answer, CHECKSUM),
    _receiver(_ANSWER, listed_media.read_answer, PARAMETERS),
    _receiver(_ANSWER, failures.await_rest_of_answer, FAILURES, when=releases.ANSWERS_AFTER_REFUSAL),
    _failing(_ANSWER, FailingPulls.read_answer, FAILURES),
    _failing(
        "_handle_failed_recv(pull_metas, req_ids, reason)",
        FailingPulls.take_over,
        FAILURES,
        when=releases.HANDLES_FAILED_PULLS,
    ),
    *load_failures.rows(CONNECTOR, FAILURES),
    CONNECTOR.each("build_connector_worker_meta()", listed_media.report, PARAMETERS, only_if=_has_media),
)

_SEAMS = (
    WORKER.used(
        *(FAILURES, PULLS, LAYOUTS, PAIRING, PARAMETERS, CHECKSUM),
        uses=(
            *("vllm_config", "is_kv_producer", "is_kv_consumer", "tp_rank", "tp_size"),
            *("_encoder", "_xfer_meta_decoder", "_xfer_resp_decoder"),
            *members(releases.HALF, "vllm_config", "is_kv_producer", "is_kv_consumer"),
            *members(releases.PULL, "req_blocks", "remote_tp_rank", "remote_tp_size"),
            *_in("MooncakeXferResponse", "status", "ok_reqs", "err_reqs", "err_msg"),
            *_in("MooncakeXferResponseStatus", "FINISH", "CONTINUE", "ERROR"),
            *_in("MooncakeConnectorMetadata", "reqs_to_recv", "reqs_to_send", "reqs_not_processed"),
            *_in("SendBlockMeta", "p_req_id", "transfer_id", "ready", "need_send", "sent", "sending"),
            *("reqs_need_send", "finished_sending_reqs", "sender_loop"),
        ),
    ),
    WORKER.used(
        FAILURES,
        uses=(
            *(
                "finished_recving_reqs",
                "receiver_loop",
                "async_zmq_ctx",
                "rpc_port",
                "_remote_agents",
                "_tp_size",
            ),
            *("_connect_to_prefiller_bootstrap(remote_bootstrap_addr)", "_pending_bootstrap_queries"),
            *_in(
                "PullReqMeta",
                "local_block_ids",
                "remote_engine_id",
                "remote_bootstrap_addr",
                "pull_tasks_count",
            ),
            MODULE.seam("TransferEngine | _load_transfer_engine()"),
            "vllm.utils.network_utils:make_zmq_socket(ctx, path, ...)",
            f"{addresses.OUTPUT}:SchedulerOutput.finished_req_ids",
        ),
    ),
    MODULE.used(PULLS, uses=("envs", "vllm.envs:VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT")),
    MODULE.used(
        LAYOUTS,
        PAIRING,
        uses=(
            *members("vllm.config.model:ModelConfig", "use_mla", "get_total_num_kv_heads()"),
            "vllm.config.cache:CacheConfig.cache_dtype",
            *members(releases.STATE_SPEC, "page_size_padded", "page_size_bytes"),
            *members(
                "vllm.config.parallel:ParallelConfig",
                "decode_context_parallel_size",
                "cp_kv_cache_interleave_size",
            ),
        ),
    ),
    CONNECTOR.used(
        PARAMETERS,
        uses=(
            *("connector_worker", "_vllm_config", "vllm.config.model:ModelConfig.is_multimodal_model"),
            "vllm.v1.outputs:KVConnectorOutput.kv_connector_worker_meta",
            f"{addresses.GROUP_MANAGER}.block_size",
            *members(addresses.STATUS, "FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"),
        ),
    ),
    WORKER.used(FAILURES, uses=["_bind_sender_thread_device"], when=releases.BINDS_THREADS),
    WORKER.used(PULLS, uses=["_layerwise"], when=releases.HAS_LAYERWISE_MODE),
    WORKER.used(LAYOUTS, uses=["_layer_specs"], when=releases.KNOWS_PAGES),
    WORKER.used(LAYOUTS, uses=[f"{releases.STATE_SPEC}.tp_replicated"], when=releases.REPLICATES_STATE),
    HALF.used(PARAMETERS, uses=["_has_mamba"], when=releases.KNOWS_PAGES),
    WORKER.used(PARAMETERS, uses=["block_len"], when=releases.ANSWERS_AFTER_REFUSAL),
    WORKER.used(PARAMETERS, LAYOUTS, uses=[releases.PAGE_ORDER]),
)

ROWS = (
    *checksum_rows(CONNECTOR),
    *_SCHEDULER_SIDE,
    *_BOTH_WORKERS,
    *_PREFILL_WORKER,
    *_DECODE_WORKER,
    *_SEAMS,
)
