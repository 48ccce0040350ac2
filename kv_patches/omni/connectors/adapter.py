"""What the package wraps in vllm-omni's connectors, and in the objects that tell them of aborts."""

from functools import partial

from kv_patches.engine.targets import ENGINE_CORE as CORE
from kv_patches.omni.connectors import (
    abort_leak,
    abort_notices,
    aborted_chunks,
    blocked_receiver,
    buffer_overrun,
    late_write,
    many_senders,
    pool_cleanup,
    releases,
    shm_cleanup,
    shm_read,
    spinning_sender,
    store_return_code,
    store_soft_pin,
)
from kv_patches.omni.connectors.blocks_in_use import BlocksInUse
from kv_patches.omni.connectors.declaration import PACKAGE, SHARED_MEMORY, SHM, STORE, TE, TRANSFER_ENGINE
from kv_patches.omni.connectors.releases import DIFFUSION_SENDS, HAS_POOLS, KNOWS_RANKS
from kv_patches.runtime import Target, members

ABORTS, CLOSING, LATE_WRITE = abort_leak.PATCH, blocked_receiver.PATCH, late_write.PATCH
OVERRUN, SENDERS, SEGMENTS = buffer_overrun.PATCH, many_senders.PATCH, shm_cleanup.PATCH
SPINNING, POOL = spinning_sender.PATCH, pool_cleanup.PATCH

_GET, _PUT = "get(from_stage, to_stage, get_key, metadata)", "put(from_stage, to_stage, put_key, data)"
_TABLE = ("_local_buffers", "_local_buffers_lock")
_PULL = (*members("MooncakeAgentMetadata", "request_id", "dst_addrs"), "TRANS_DONE", "TRANS_ERROR")

ENGINE, MESSAGES = Target(f"{TRANSFER_ENGINE}:{TE}"), Target(TRANSFER_ENGINE)
RANKED, UNRANKED = Target(ENGINE.address, KNOWS_RANKS), Target(ENGINE.address, ~KNOWS_RANKS)
# Only these allocators, since connectors that no patch concerns use the same class.
ALLOCATOR = Target(f"{TRANSFER_ENGINE}:BufferAllocator", inside=(ENGINE, lambda owner: [owner.allocator]))

_TRANSFER_ENGINE = (
    ENGINE.wrap("__init__(config)", late_write.give_replaceable_engine, LATE_WRITE),
    ENGINE.built(spinning_sender.sleep_in_writes, SPINNING, uses=("engine", "protocol", "can_put")),
    ENGINE.wrap(_PUT, partial(abort_leak.note_put, abort_leak.discard_buffers), ABORTS, uses=_TABLE),
    ENGINE.wrap(_GET, many_senders.get, SENDERS, uses=("_make_key(key, from_stage, to_stage)", "_closed")),
    RANKED.wrap(
        "update_sender_info(sender_host, sender_zmq_port, sender_rank)", many_senders.check_rank, SENDERS
    ),
    RANKED.used(SENDERS, uses=("_query_metadata_at(get_key, host, port)", "_sender_endpoints")),
    UNRANKED.built(many_senders.add_table, SENDERS, uses=("sender_host", "sender_zmq_port")),
    UNRANKED.wrap("update_sender_info(sender_host, sender_zmq_port)", many_senders.register_rank, SENDERS),
    UNRANKED.used(SENDERS, uses=("_query_metadata_from_sender(get_key)",)),
    Target(f"{PACKAGE}.utils.initialization", ~releases.HAS_PORT_STRIDE).imported(
        many_senders.add_stride, SENDERS
    ),
    # The first changes the socket that the second makes.
    ENGINE.wrap("_get_req_socket(zmq_addr, timeout_ms)", late_write.hold_failed_pulls, LATE_WRITE),
    ENGINE.wrap("_get_req_socket(zmq_addr, timeout_ms)", blocked_receiver.lend_socket, CLOSING),
    ENGINE.wrap("close()", blocked_receiver.close, CLOSING, uses=("_req_local", "_bind_error", "zmq_ctx")),
    ENGINE.wrap(
        "_handle_pull_request(response_queue, notify_addr, identity, payload)",
        buffer_overrun.handle_pull,
        OVERRUN,
        uses=("_notify_listener(notify_addr)", *_TABLE),
    ),
    ENGINE.wrap("cleanup(request_id, from_stage, to_stage)", pool_cleanup.cleanup, POOL, uses=_TABLE),
    ENGINE.used(ABORTS, uses=("cleanup(request_id)",)),
    ENGINE.used(OVERRUN, LATE_WRITE, uses=("allocator", "base_ptr")),
    ENGINE.used(
        LATE_WRITE, uses=("pool", "pool_size", "engine", "rpc_port", "host", "protocol", "device_name")
    ),
    ALLOCATOR.each("free(offset, size)", BlocksInUse.free, OVERRUN, LATE_WRITE, rule=BlocksInUse),
    MESSAGES.used(CLOSING, OVERRUN, LATE_WRITE, uses=("QUERY_INFO",)),
    MESSAGES.used(OVERRUN, uses=(*_PULL, "MooncakeAgentMetadata.lengths", "ManagedBuffer.release()")),
    MESSAGES.used(LATE_WRITE, uses=(*_PULL, "MooncakeAgentMetadata.remote_port", "QueryRequest.request_id")),
    MESSAGES.used(LATE_WRITE, uses=("TransferEngine", "INFO_NOT_FOUND", f"{TE}._closed")),
)

MEMORY, PAYLOAD_STORE = Target(f"{SHARED_MEMORY}:{SHM}"), Target(f"{STORE}:MooncakeStoreConnector")

_OTHER_CONNECTORS = (
    MEMORY.used(SEGMENTS, uses=("_pending_keys", "_pending_keys_lock"), when=releases.LISTS_KEYS_IN_A_DICT),
    # A segment must be in its sender's table before it can be discarded.
    MEMORY.wrap(_PUT, partial(abort_leak.note_put, abort_leak.discard_segments), ABORTS),
    MEMORY.wrap(_PUT, shm_cleanup.put, SEGMENTS),
    MEMORY.wrap("cleanup(request_id)", shm_cleanup.cleanup, SEGMENTS),
    MEMORY.wrap("close()", shm_cleanup.close, SEGMENTS),
    MEMORY.wrap(_GET, shm_read.get, shm_read.PATCH, uses=("deserialize_obj(data)",)),
    MEMORY.wrap("_get_data_with_lock(lock_file, shm_handle)", shm_read.read, shm_read.PATCH),
    Target(SHARED_MEMORY).used(shm_read.PATCH, uses=("shm_read_bytes(meta)",)),
    Target(SHARED_MEMORY).wrap("shm_write_bytes(payload, name)", shm_cleanup.write, SEGMENTS),
    Target(STORE).imported(store_soft_pin.add_old_name, store_soft_pin.PATCH, uses=("ReplicateConfig",)),
    PAYLOAD_STORE.used(store_soft_pin.PATCH, uses=("pin",)),
    PAYLOAD_STORE.built(store_return_code.check_puts, store_return_code.PATCH, uses=("put(...)", "store")),
)

_MODULE, _BASE = "vllm_omni.engine.orchestrator", releases.HAS_ORCHESTRATOR_BASE
ORCHESTRATOR = Target(f"{_MODULE}:Orchestrator")
_WITH_POOLS = (Target(f"{_MODULE}:OrchestratorBase", _BASE), Target(ORCHESTRATOR.address, HAS_POOLS & ~_BASE))
WITHOUT_POOLS, _ABORT = Target(ORCHESTRATOR.address, ~HAS_POOLS), "_abort_request_ids(request_ids)"
_TELLING = (
    "request_states",
    f"{_MODULE}:OrchestratorRequestState.stage_submit_ts",
    "vllm_omni.engine.stage_engine_core_client:StageEngineCoreClient.stage_type",
    "vllm.v1.engine.core_client:AsyncMPClient.call_utility_async(method, ...)",
)
_POOLS = ("stage_pools", *members("vllm_omni.engine.stage_pool:StagePool", "clients", "stage_type"))
_COMPANIONS = f"_companion_map | {_MODULE}:CfgCompanionTracker._companion_map"
WORKER, CHUNKS = Target("vllm.v1.worker.worker_base:WorkerBase"), Target(releases.CHUNK_ADAPTER)
DIFFUSION_WORKER = Target("vllm_omni.diffusion.worker.diffusion_worker:DiffusionWorker", DIFFUSION_SENDS)
_DIFFUSION_CLIENT = "vllm_omni.diffusion.stage_diffusion_client:StageDiffusionClient"
_STREAMING = (
    *("connector", "_pending_save_reqs", "_save_cond", "vllm.sampling_params:SamplingParams.stop"),
    *members("vllm.v1.request:Request", "resumable", "sampling_params", "is_finished()"),
    *("vllm.v1.request:RequestStatus.FINISHED_ABORTED", "vllm_omni.request:OmniRequest.external_req_id"),
)

_ABORTS = (
    *(each.wrap(_ABORT, abort_notices.abort_in_pools, ABORTS, uses=_POOLS) for each in _WITH_POOLS),
    *(
        each.wrap(
            "_release_request_bindings(request_ids)",
            abort_notices.note_answered,
            ABORTS,
            uses=members(
                f"{_MODULE}:OrchestratorRequestState", "final_stage_id", "finished_final_output_stage_ids"
            ),
            when=releases.releases_bindings(each.address),
        )
        for each in _WITH_POOLS
    ),
    WITHOUT_POOLS.wrap("_handle_abort(msg)", abort_notices.abort_in_clients, ABORTS, uses=("stage_clients",)),
    WITHOUT_POOLS.used(ABORTS, uses=("_companion_map | _cfg_tracker", _COMPANIONS)),
    ORCHESTRATOR.used(ABORTS, uses=_TELLING),
    CORE.imported(abort_leak.add_core_call, ABORTS, uses=("collective_rpc(method, timeout, args, ...)",)),
    CORE.wrap("add_request(request, ...)", abort_leak.admit, ABORTS),
    CORE.used(ABORTS, uses=("scheduler", "vllm.v1.core.sched.scheduler:Scheduler.requests")),
    WORKER.imported(abort_leak.add_worker_calls, ABORTS, uses=(WORKER.address,)),
    DIFFUSION_WORKER.imported(abort_leak.add_diffusion_worker_call, ABORTS, uses=(DIFFUSION_WORKER.address,)),
    DIFFUSION_WORKER.used(ABORTS, uses=(f"{_DIFFUSION_CLIENT}.collective_rpc_async(method, ...)",)),
    # The second takes the marker of an abort, and passes it no further.
    CHUNKS.wrap(
        "_send_single_request(task)",
        aborted_chunks.reset,
        ABORTS,
        uses=[f"cleanup_sender(external_req_id) | {name}" for name in releases.SENDER_STATE],
        when=~releases.ADAPTER_RESETS_ON_ABORT,
    ),
    CHUNKS.wrap("_send_single_request(task)", aborted_chunks.discard, ABORTS, uses=_STREAMING),
    CHUNKS.wrap(
        "finish_requests(request_ids, finished_status, requests)",
        aborted_chunks.finish_in_adapter,
        ABORTS,
        when=releases.ADAPTER_HEARS_OF_ABORTS,
    ),
    Target("vllm_omni.core.sched.omni_ar_scheduler:OmniARScheduler", ~releases.ADAPTER_HEARS_OF_ABORTS).each(
        "finish_requests(request_ids, finished_status)",
        aborted_chunks.finish_in_scheduler,
        ABORTS,
        only_if=lambda scheduler: scheduler.chunk_transfer_adapter is not None,
        uses=("chunk_transfer_adapter", "requests"),
    ),
)

ROWS = (*_TRANSFER_ENGINE, *_OTHER_CONNECTORS, *_ABORTS)
