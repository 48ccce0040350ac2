"""Where each release keeps the NIXL connector, and what else differs between them."""

import functools
import math
import operator
import sys
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from kv_patches.connectors.nixl import mamba
from kv_patches.connectors.nixl.protocols import NixlLoad, NixlScheduler, NixlWorker, RemoteRank, Tables
from kv_patches.runtime import VLLM, Inner, Sign, Target, defines, mentions, release


class Home(NamedTuple):
    connector: Target
    scheduler: Target
    worker: Target
    listener: Target
    """The module whose thread answers on the side channel."""
    metadata: Target
    """The module with the classes of the connector's messages."""


_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
_ONE, _NIXL = f"{_CONNECTORS}.v1.nixl_connector", f"{_CONNECTORS}.v1.nixl"
_IS_PACKAGE, _IS_SPLIT = defines(f"{_NIXL}.worker"), defines(f"{_NIXL}.base_worker")


def _home(when: Sign, name: str, *modules: str) -> Home:
    classes = (f":{name}", f":{name}Scheduler", f":{name}Worker", "", "")
    return Home(*(Target(module + each, when) for module, each in zip(modules, classes, strict=True)))


def _in_package(when: Sign, name: str, start: str, listener: str) -> Home:
    files = ("connector", f"{start}scheduler", f"{start}worker", listener, "metadata")
    return _home(when, name, *(f"{_NIXL}.{file}" for file in files))


PULLING = (
    _in_package(_IS_SPLIT, "NixlPullConnector", "pull_", "base_scheduler"),
    _in_package(_IS_PACKAGE & ~_IS_SPLIT, "NixlConnector", "", "scheduler"),
    _home(~_IS_PACKAGE & ~_IS_SPLIT, "NixlConnector", *[_ONE] * 5),
)
"""`NixlConnector` from 0.24, from 0.20, and before."""
PUSHING = _in_package(_IS_SPLIT, "NixlPushConnector", "push_", "base_scheduler")


def _has(part: str, member: str) -> Sign:
    """That part of the connector, named by a field of `Home`, has the member."""
    return functools.reduce(operator.or_, (defines(getattr(home, part).seam(member)) for home in PULLING))


_SPLITS = "physical_blocks_per_logical_kv_block"
CUT = "_truncate_mamba_request_for_prefill"
CUTS_LATE = (
    _has("scheduler", CUT)
    & _has("scheduler", "on_new_request")
    & ~mentions(f"{_NIXL}.base_scheduler:NixlBaseConnectorScheduler.on_new_request", CUT)
)
PAIRS_SCRATCH_SLOTS = _has("scheduler", "_has_mamba") & ~_has("scheduler", "_ssm_spec_blocks")
PAIRS_BY_TOKEN = _has("metadata", "ReqMeta.covered_sub_blocks")
REARRANGES_WRONGLY = release(VLLM, ">=0.26") & ~mentions(
    f"{_CONNECTORS}.utils:kv_postprocess_blksize_and_layout_on_receive", "transpose"
)
JOINS_ANY_ORDER = ~mentions(f"{_NIXL}.base_worker:NixlBaseConnectorWorker", "is_block_contiguous")
REPORTS_BY_REQUEST = mentions(f"{_NIXL}.base_worker:NixlBaseConnectorWorker", "failed_recving")
TRUSTS_THE_SCHEDULERS_CLOCK = ~_has("metadata", "NixlConnectorMetadata.scheduler_clock")
ENDS_LEASES_IN_ORDER = _has("worker", "_send_heartbeats") & ~_has("worker", "_reap_expired_send_leases")
RENEWS_LATE = _has("scheduler", "_last_heartbeat_time") & ~_has("scheduler", "_new_heartbeat_reqs")
COMPARES_CLOCKS = _has("worker", "_get_lease_lapsed_recvs")
EVICTS_BUSY_ENGINES = _has("worker", "_evict_stale_engines") & ~_has("worker", "_mark_remote_engine_invalid")
SILENCES_PCP_RANKS = mentions(f"{_NIXL}.connector:NixlBaseConnector.get_transfer_results", "pcp_rank")
SLEEPS = _has("worker", "unregister_kv_caches")
RESTORES = _has("worker", "checkpoint_restore")
"""From 0.36, a worker that is restored from a checkpoint makes a new NIXL agent."""
_COMPUTED_BLOCKS = "vllm.v1.core.kv_cache_manager:KVCacheManager.get_block_ids_for_computed_tokens"
HANDS_OFF_LOOKAHEAD = release(VLLM, "<0.34") & ~defines(_COMPUTED_BLOCKS)
DOES_NOT_WAIT_FOR_STATES = release(VLLM, "<0.25") & ~_has("worker", "_sync_device_after_mamba_recv")
RELEASES_BY_ITS_OWN_ID = release(VLLM, "<0.21")
PUSHES_FROM_THE_START = ~mentions(PUSHING.worker.seam("_xfer_blocks"), "_apply_prefix_caching")
PUSH_SEAMS = {
    PUSHING.scheduler: ("_push_pending_registrations", "get_exchange_clipped_blocks | get_sw_clipped_blocks"),
    PUSHING.worker: (
        *("_pending_d_registrations", "_sending_transfers", "_finished_blocks_inbox", "_push_writer_wake"),
        *("_reqs_to_process", "consumer_notification_counts_by_req"),
        f"{_NIXL}.utils:get_transfer_id | {_NIXL}.utils:get_base_request_id",
    ),
    PUSHING.metadata: (
        "NixlConnectorMetadata.push_registrations",
        "NixlConnectorMetadata.push_finished_blocks",
    ),
}


def probed(home: Home) -> Iterator[tuple[str, Sign]]:
    """The names that this file probes for, each with the builds that must have it."""
    yield home.scheduler.seam("is_bidirectional_kv_xfer_enabled"), release(VLLM, ">=0.21")
    yield (
        home.metadata.seam("NixlAgentMetadata.physical_blocks_per_logical_kv_block"),
        release(VLLM, ">=0.21,<0.36"),
    )
    yield home.metadata.seam("NixlAgentMetadata.attn_backend_name"), release(VLLM, ">=0.20")
    yield home.metadata.seam("NixlAgentMetadata.ssm_sizes"), release(VLLM, "<0.21")
    yield home.worker.seam("_map_block_ids_for_block_size_ratio"), release(VLLM, ">=0.27,<0.29")
    topology = (
        f"{_CONNECTORS}.utils:TransferTopology.split_k_and_v | {_CONNECTORS}.utils:TpKVTopology.split_k_and_v"
    )
    yield topology, release(VLLM, "<0.26")
    yield "vllm.v1.kv_cache_interface:KVCacheGroupSpec.enable_kv_transfer", release(VLLM, ">=0.30,<0.34")
    yield _COMPUTED_BLOCKS, release(VLLM, ">=0.25,<0.34")
    yield home.scheduler.seam("_num_prefill_backoff_tokens"), release(VLLM, ">=0.35")
    yield f"{_NIXL}.utils:get_transfer_id", release(VLLM, ">=0.36")
    yield home.worker.seam("dst_region_group_ids"), release(VLLM, ">=0.30,<0.34")
    yield home.metadata.seam("ReqMeta.dcp_size"), release(VLLM, ">=0.29")
    yield f"{_CONNECTORS}.utils:TransferTopology._engines", _has("worker", "transfer_topo")


def load_fields() -> set[str]:
    """The fields of a load. Older releases have no `pp_size` and no `dcp_size`."""
    return set((sys.modules.get(f"{_NIXL}.metadata") or sys.modules[_ONE]).ReqMeta.__annotations__)


def loads_last_turn(half: NixlScheduler) -> bool:
    return getattr(half, "is_bidirectional_kv_xfer_enabled", False)


def backoff(half: Any, length: int) -> int:
    """How much of a prompt's end the connector leaves to the decode server. It can say that from 0.35."""
    return (
        int(half._num_prefill_backoff_tokens(length)) if hasattr(half, "_num_prefill_backoff_tokens") else 0
    )


def loads_states_twice(half: NixlScheduler) -> bool:
    """On 0.18 a Mamba state has seen the prompt's last token, which the decode server runs again."""
    return not hasattr(half, "_has_mamba") and bool(mamba.state_groups(half.kv_cache_config))


class PeerLayout(NamedTuple):
    block_size: int
    """As its attention kernel has it."""
    splits: int | None
    """How many of those are one block of its scheduler. Only 0.21 to 0.35 say that in a handshake."""
    order: str
    backend: str
    """Empty before 0.20, where both servers have the same."""


def rank_in(handshake: bytes) -> Any:
    """The `RemoteRank` in a handshake's `agent_metadata_bytes`."""
    import msgspec

    return SimpleNamespace(**msgspec.msgpack.decode(handshake))


def layout_of(peer: RemoteRank) -> PeerLayout:
    splits, backend = getattr(peer, _SPLITS, None), getattr(peer, "attn_backend_name", "")
    return PeerLayout(peer.block_size, splits, peer.kv_cache_layout, backend)


def splits_by_its_own_count(rank: RemoteRank) -> bool:
    """Before 0.21 a worker splits a peer's blocks as its own kernel does, except in a Mamba model."""
    return not (hasattr(rank, _SPLITS) or "pp_size" in load_fields() or any(getattr(rank, "ssm_sizes", ())))


def splits_of(worker: NixlWorker, load: NixlLoad, peer: PeerLayout) -> int | None:
    """`peer.splits`. Where a handshake does not say, it is known only if this worker takes it to be 1."""
    is_alike = load.tp_size == worker.world_size or not worker._has_mamba
    return peer.splits or (1 if is_alike and worker._physical_blocks_per_logical_kv_block == 1 else None)


def maps_dcp(worker: NixlWorker, load: NixlLoad) -> bool:
    """From 0.29, if either server has DCP, the worker pairs whole blocks by their place in the prompt."""
    own = worker.vllm_config.parallel_config.decode_context_parallel_size
    return hasattr(load, "dcp_size") and max(load.dcp_size, own) > 1


def maps_regions(worker: Any, load: NixlLoad) -> bool:
    """From 0.30, if the servers group their layers differently, the worker pairs blocks by their tokens."""
    theirs = getattr(worker, "dst_region_group_ids", {}).get(load.remote.engine_id)
    return bool(theirs and worker.region_group_ids and theirs != worker.region_group_ids)


def transferred_groups(kv_cache_config: Any) -> list[Any]:
    return [each for each in kv_cache_config.kv_cache_groups if getattr(each, "enable_kv_transfer", True)]


@functools.cache
def hands_off_lookahead() -> bool:
    """`HANDS_OFF_LOOKAHEAD`, in a server."""
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    return not hasattr(KVCacheManager, "get_block_ids_for_computed_tokens")


def splits_interleaved_heads(worker: NixlWorker, load: NixlLoad, peer: PeerLayout) -> bool:
    """Whether a rank would take a part of each block for some of its heads. From 0.20 that is refused."""
    if hasattr(worker, "transfer_topo") or peer.order != "NHD" or load.tp_size == worker.world_size:
        return False
    return bool(
        min(load.tp_size, worker.world_size) < worker.vllm_config.model_config.get_total_num_kv_heads()
    )


def _keys_apart(worker: NixlWorker) -> bool | None:
    """Whether a layer's keys and values are two tensors to the worker. None from 0.26, which packs them."""
    return getattr(vars(worker).get("transfer_topo") or vars(worker)["kv_topo"], "split_k_and_v", None)


def _attention_caches(worker: NixlWorker) -> list[Any]:
    """Those in which a read lands. A buffer on the host has the device's shape, and an order of its own."""
    caches = worker.host_xfer_buffers if worker.use_host_buffer else worker.device_kv_caches
    groups, states = worker.kv_cache_config.kv_cache_groups, mamba.state_groups(worker.kv_cache_config)
    of_states = {name for index in states for name in groups[index].layer_names}
    return [cache for name, cache in caches.items() if name not in of_states]


def rearranges(worker: NixlWorker) -> bool:
    """The code that joins smaller blocks takes four dimensions, and kills the engine on any other cache."""
    is_general = "dcp_size" in load_fields()  # From 0.29 every cache has one shape.
    return is_general or _keys_apart(worker) or all(cache.ndim == 4 for cache in _attention_caches(worker))


def permutes(worker: NixlWorker) -> bool:
    """The same for `enable_permute_local_kv`. From 0.26 it is given no cache that it cannot take."""
    return _keys_apart(worker) is None or rearranges(worker)


def has_tokens_outermost(worker: NixlWorker) -> bool:
    """Of a block's tokens and heads, in memory. From 0.26 a cache's shape has the heads first."""
    tokens, heads = (-2, -3) if _keys_apart(worker) is None else (-3, -2)
    return all(cache.stride(tokens) > cache.stride(heads) for cache in _attention_caches(worker))


def without_joining(worker: NixlWorker, post_process: Inner[None], *arguments: object) -> None:
    """From 0.27 the same method zeroes what a load has not covered."""
    if hasattr(type(worker), "_map_block_ids_for_block_size_ratio"):
        post_process(*arguments, False)


def rearranged_caches(worker: NixlWorker) -> str:
    """The name of the worker's caches that it rearranges after a load."""
    return "_attention_kv_caches" if hasattr(worker, "_attention_kv_caches") else "device_kv_caches"


def agents_of(worker: NixlWorker) -> list[object]:
    """A worker that is built for a checkpoint has no NIXL agent until it is restored."""
    return [worker.nixl_wrapper] if hasattr(worker, "nixl_wrapper") else []


def renews_leases(worker: NixlWorker) -> bool:
    return hasattr(worker, "_send_heartbeats")


def reconnects(worker: NixlWorker) -> bool:
    """From 0.32 a worker shakes hands again by itself, and reads any hand-off afterwards."""
    return hasattr(worker, "_mark_remote_engine_invalid")


def failed_requests(worker: NixlWorker) -> Iterator[str]:
    """Takes the failed requests' ids out of the worker's queue, which in 0.18 is a set."""
    failures = worker._failed_recv_reqs
    while failures if isinstance(failures, set) else not failures.empty():
        yield failures.pop() if isinstance(failures, set) else failures.get_nowait()


LIMIT = "kv_load_timeout"
_LEAST_DEFAULT_LIMIT = 10


def load_limit(worker: NixlWorker) -> float:
    """How many seconds a prefill server may be silent: two leases, or one where leases are not renewed."""
    from vllm import envs

    setting = worker.vllm_config.kv_transfer_config.get_from_extra_config
    if renews_leases(worker):
        default = 2 * float(str(setting("kv_lease_duration", 30)))
    else:
        default = envs.VLLM_NIXL_ABORT_REQUEST_TIMEOUT
    given = setting(LIMIT, None)
    try:
        limit = max(default, _LEAST_DEFAULT_LIMIT) if given is None else float(str(given))
    except ValueError:
        limit = math.nan
    if not limit > 0:
        raise ValueError(f"{LIMIT} in kv_connector_extra_config must be seconds above 0, not {given!r}")
    return limit


def first_rank() -> tuple[int, ...]:
    """The rank that every server has, as a handshake names it. From 0.26 it has a PP rank too."""
    return (0, 0) if "pp_size" in load_fields() else (0,)


def fail(worker: NixlWorker, request_id: str, load: NixlLoad) -> None:
    """Fails a load as a failed handshake does. It finishes once none of its reads is left."""
    if not any(load.local_block_ids):
        if worker._recving_metadata.get(request_id) is load:
            del worker._recving_metadata[request_id]
    elif isinstance(worker._failed_recv_reqs, set):
        worker._failed_recv_reqs.add(request_id)
    else:
        worker._failed_recv_reqs.put(request_id)


RECONNECTING = (
    "_background_nixl_handshake(req_id, remote_engine_id, meta)",
    *("_handshake_initiation_executor", "_handshake_futures", "_handshake_lock"),
    "engine_id",
    "dst_num_blocks",
    "_remote_agents",
    "transfer_topo | _tp_size",
    "transfer_topo | _block_size",
    "_cleanup_remote_engine(engine_id, log_eviction) | dst_xfer_side_handles",
)


def forget_layout(worker: NixlWorker, engine_id: str) -> None:
    """Forgets what a handshake records only once for each engine id."""
    if engine_id == worker.engine_id:
        return
    worker.dst_num_blocks.pop(engine_id, None)
    if hasattr(worker, "transfer_topo"):
        engines = worker.transfer_topo._engines
        for key in list(engines):
            if engine_id == (key if isinstance(key, str) else key[0]):
                del engines[key]
    else:
        worker._tp_size.pop(engine_id, None)
        worker._block_size.pop(engine_id, None)


def disconnect(worker: NixlWorker, engine_id: str) -> None:
    """The next load from the engine starts with a handshake. Before 0.24 a worker never lets go of one."""
    if hasattr(worker, "_cleanup_remote_engine"):
        worker._cleanup_remote_engine(engine_id, log_eviction=False)
        return
    for descriptors in worker.dst_xfer_side_handles.pop(engine_id, {}).values():
        worker.nixl_wrapper.release_dlist_handle(descriptors)
    for agent in worker._remote_agents.pop(engine_id).values():
        worker.nixl_wrapper.remove_remote_agent(agent)
    forget_layout(worker, engine_id)


def pairs_by_transfer_id() -> bool:
    """From 0.36 a router gives both legs of a push one `transfer_id`, and before that one request id."""
    return hasattr(sys.modules[f"{_NIXL}.utils"], "get_transfer_id")


def pairing_key(request_id: str, params: Mapping[str, object]) -> str:
    """What the two legs of a push have in common. `params` may be a registration."""
    if pairs_by_transfer_id():
        return str(params.get("transfer_id"))
    return str(sys.modules[f"{_NIXL}.utils"].get_base_request_id(request_id))


def registration_timeout(worker: NixlWorker) -> float:
    setting = worker.vllm_config.kv_transfer_config.get_from_extra_config
    return float(setting("push_registration_timeout", setting("decoder_kv_blocks_ttl", 480)))


def offer_again(
    worker: NixlWorker, request_id: str, blocks: Tables, registration: Mapping[str, object]
) -> None:
    """Lets a finished request's blocks wait for another registration."""
    more = (registration["transfer_id"], None) if pairs_by_transfer_id() else ()
    worker._finished_blocks_inbox.put((request_id, blocks, *more))
    worker._push_writer_wake.set()


def finished_sending(results: Any) -> set[str]:
    sent: set[str] = results[0] if isinstance(results, tuple) else results.finished_sending
    return sent


def clipped(half: Any, tables: Tables) -> Tables:
    """The part of a request's blocks that a transfer covers."""
    part: Tables = (getattr(half, "get_exchange_clipped_blocks", None) or half.get_sw_clipped_blocks)(tables)
    return part


def unpushable(half: NixlScheduler, their_tp: int) -> str | None:
    """Before 0.26 a rank waits only for the first of its writers, and MLA is written to only one rank."""
    config = half.vllm_config
    tp = config.parallel_config.tensor_parallel_size
    if "pp_size" in load_fields() or their_tp == tp or (their_tp < tp and not config.model_config.use_mla):
        return None
    return (
        f"its server has TP {their_tp}, and this one TP {tp}. Give both the same, or use vLLM 0.26 or later"
    )
