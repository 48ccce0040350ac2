"""What the package wraps in `MooncakeLayerwiseConnector`, and in the push connector that succeeds it."""

from typing import Any

from kv_patches.connectors.ascend_layerwise import (
    decode_legs,
    heartbeats,
    loads,
    preemptions,
    push,
    releases,
    writes,
)
from kv_patches.connectors.ascend_layerwise.decode_legs import DecodeLegs
from kv_patches.connectors.ascend_layerwise.failures import PATCH as FAILURES
from kv_patches.connectors.ascend_layerwise.loads import AwaitedLoads
from kv_patches.connectors.ascend_layerwise.parameters import LayerwiseGate
from kv_patches.connectors.ascend_layerwise.preemptions import QueuedWrites, Sends
from kv_patches.connectors.ascend_layerwise.protocols import LayerwiseHalf, LayerwiseMeta, LayerwiseWorker
from kv_patches.connectors.ascend_layerwise.writes import CheckedWrites
from kv_patches.connectors.ascend_mooncake.adapter import MAMBA, PARAMETERS, SOCKETS, halves_of, nz_row
from kv_patches.connectors.ascend_mooncake.mamba_prompts import LAYERWISE_CUT, LAYERWISE_CUTS_LATE
from kv_patches.connectors.ascend_mooncake.releases import FOLDER, HAS_PUSH, LAYERWISE, PULL
from kv_patches.engine.addresses import OUTPUT, REQUEST
from kv_patches.engine.targets import SCHEDULER
from kv_patches.runtime import Target, members
from kv_patches.transfer import abandoned_loads, ascend_timeouts, load_failures, mamba_prompts, saves, targets
from kv_patches.transfer.handoff.adapter import gate_rows

MODULE, CONNECTOR = Target(LAYERWISE), Target(f"{LAYERWISE}:MooncakeLayerwiseConnector")
HALF = halves_of(CONNECTOR, f"{CONNECTOR.address}Scheduler")
WORKER = Target(f"{CONNECTOR.address}Worker")
LISTENER, WRITER = Target(f"{LAYERWISE}:{loads.LISTENER}"), Target(f"{LAYERWISE}:KVCacheSendingLayerThread")
QUEUE = Target("queue:Queue", inside=(WRITER, lambda writer: [writer.send_queue]), is_foreign=True)
_ADMIT, _BUILD = (
    "update_state_after_alloc(request, blocks, num_external_tokens)",
    "build_connector_meta(scheduler_output)",
)
CLIENT = Target("httpx:Client", inside=(HALF, lambda half: [half.metaserver_client]), is_foreign=True)
PUSH = Target(f"{PULL}:MooncakePushConnector", HAS_PUSH)
PUSH_HALF = Target(f"{FOLDER}.mooncake.push_scheduler:MooncakePushConnectorScheduler", HAS_PUSH)
PUSH_WORKER = Target(f"{FOLDER}.mooncake.push_worker:MooncakePushConnectorWorker", HAS_PUSH)
_START, _SIGNAL = "start_load_kv(metadata)", "send_done_send_signal(req_id, req_meta, group_idx, ...)"
_USES = (
    *map(HALF.seam, (*LayerwiseHalf.__annotations__, "_access_metaserver(url, message)")),
    *map(WORKER.seam, (*LayerwiseWorker.__annotations__, "_recving_metadata | request_map")),
    *members("ReqMeta", *LayerwiseMeta.__annotations__),
    *("DONE_SENDING_MSG", "GET_META_MSG", "get_external_request_id(request_id)", *SOCKETS),
    *("MooncakeLayerwiseConnectorMetadata.requests", "SendTask.send_request"),
    *members(f"{OUTPUT}:CachedRequestData", "req_ids", "new_block_ids"),
    SCHEDULER.seam("requests"),
    f"{REQUEST}.kv_transfer_params",
    *members("vllm.config.kv_transfer:KVTransferConfig", "kv_load_failure_policy", "kv_port"),
    *members("vllm.config.parallel:ParallelConfig", "rank", "data_parallel_rank"),
    "vllm.envs:VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT",
)


def _decodes(half: Any) -> bool:
    return half.vllm_config.kv_transfer_config.is_kv_consumer


def _prefills(half: Any) -> bool:
    return not _decodes(half)


ROWS = (
    # The connector. The gate hides a hand-off that is refused from the cut.
    *gate_rows(CONNECTOR, LayerwiseGate, PARAMETERS),
    mamba_prompts.row(CONNECTOR, HALF, "need_truncate", LAYERWISE_CUT, MAMBA, when=LAYERWISE_CUTS_LATE),
    *saves.allocation_rows(CONNECTOR, FAILURES, rule=preemptions.allocations_of),
    *saves.worker_rows(CONNECTOR, preemptions.holds_of, FAILURES),
    *load_failures.rows(CONNECTOR, FAILURES),
    abandoned_loads.early_failures_row(CONNECTOR, FAILURES),
    MODULE.used(FAILURES, uses=_USES),
    MODULE.used(PARAMETERS, uses=[HALF.seam("need_truncate")], when=releases.CUTS_PROMPTS),
    # The decode side.
    HALF.each(_ADMIT, DecodeLegs.admit, FAILURES, rule=DecodeLegs, only_if=_decodes),
    HALF.each(_BUILD, DecodeLegs.build, FAILURES, rule=DecodeLegs, only_if=_decodes),
    CLIENT.each("post(url, json)", DecodeLegs.post, FAILURES, rule=decode_legs.of_client),
    nz_row(WORKER),
    WORKER.each(_START, AwaitedLoads.start, FAILURES, rule=AwaitedLoads, only_if=_decodes),
    WORKER.each("get_finished()", AwaitedLoads.poll, FAILURES, rule=AwaitedLoads, only_if=_decodes),
    MODULE.wrap("make_zmq_socket", loads.listen, FAILURES, uses=[LISTENER.seam("task_tracker")]),
    LISTENER.wrap("update_done_task(req_id, ...) | update_task(req_id, ...)", loads.count_signal, FAILURES),
    # The prefill side.
    HALF.built(heartbeats.start, FAILURES),
    HALF.each(_ADMIT, Sends.admit, FAILURES, rule=Sends, only_if=_prefills),
    HALF.each(_BUILD, Sends.build, FAILURES, rule=Sends, only_if=_prefills),
    WORKER.each(f"{releases.PREPARE_STEP}(metadata) | {_START}", preemptions.start_step, FAILURES),
    WORKER.wrap("update_decoder_info(req_id, req_meta)", writes.shake_hands, FAILURES),
    WORKER.wrap(
        _SIGNAL.replace("...", "trans_flag"), writes.heed_flag, FAILURES, when=releases.CHECKS_WRITES
    ),
    WORKER.wrap(_SIGNAL, writes.signal, FAILURES),
    WRITER.each("_transfer_kv_cache(send_task)", CheckedWrites.write_layer, FAILURES, rule=CheckedWrites),
    WRITER.each(
        "get_transfer_meta(send_task, req_id, ...)", CheckedWrites.describe, FAILURES, rule=CheckedWrites
    ),
    WRITER.used(FAILURES, uses=("engine", "send_queue", "vllm_config")),
    QUEUE.each("put(item)", QueuedWrites.put, FAILURES, rule=QueuedWrites),
    QUEUE.each("get()", QueuedWrites.get, FAILURES, rule=QueuedWrites),
    ascend_timeouts.row(FAILURES),
    # The push connector.
    *gate_rows(PUSH, push.LayerPushGate, PARAMETERS),
    PUSH_HALF.used(PARAMETERS, uses=("need_truncate", "metaserver_client", "_reqs_aborted")),
    nz_row(PUSH_WORKER),
    targets.in_scheduler(PUSH).each(_BUILD, push.PushedSteps.build, FAILURES, rule=push.PushedSteps),
    PUSH.each("handle_preemptions(kv_connector_metadata)", push.end_writes, FAILURES),
    PUSH_WORKER.wrap("_prepare_destinations(state, request)", push.start_request, FAILURES),
    PUSH_WORKER.used(FAILURES, uses=("_pending_sends", "_process_sending_requests")),
)
