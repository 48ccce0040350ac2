"""Where each release keeps the NIXL connector, and what else differs between them."""

import functools
import math
import operator
import sys
from collections.abc import Iterator
from typing import NamedTuple

from kv_patches.connectors.nixl.protocols import NixlLoad, NixlScheduler, NixlWorker, RemoteRank
from kv_patches.runtime import VLLM, Sign, Target, defines, mentions, release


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


CUT = "_truncate_mamba_request_for_prefill"
CUTS_AFTER_THE_LOOKUP = (
    _has("scheduler", CUT)
    & _has("scheduler", "on_new_request")
    & ~mentions(f"{_NIXL}.base_scheduler:NixlBaseConnectorScheduler.on_new_request", CUT)
)
PAIRS_SCRATCH_SLOTS = _has("scheduler", "_has_mamba") & ~_has("scheduler", "_ssm_spec_blocks")
PAIRS_BY_TOKEN = _has("metadata", "ReqMeta.covered_sub_blocks")
REARRANGES_IN_THE_OLD_ORDER = release(VLLM, ">=0.26") & ~mentions(
    f"{_CONNECTORS}.utils:kv_postprocess_blksize_and_layout_on_receive", "transpose"
)
REPORTS_BY_REQUEST = mentions(f"{_NIXL}.base_worker:NixlBaseConnectorWorker", "failed_recving")
TRUSTS_THE_SCHEDULERS_CLOCK = ~_has("metadata", "NixlConnectorMetadata.scheduler_clock")
ENDS_LEASES_IN_ORDER = _has("worker", "_send_heartbeats") & ~_has("worker", "_reap_expired_send_leases")
RENEWS_LATE = _has("scheduler", "_last_heartbeat_time") & ~_has("scheduler", "_new_heartbeat_reqs")
COMPARES_CLOCKS = _has("worker", "_get_lease_lapsed_recvs")
EVICTS_BUSY_ENGINES = _has("worker", "_evict_stale_engines") & ~_has("worker", "_mark_remote_engine_invalid")
SLEEPS = _has("worker", "unregister_kv_caches")
RESTORES = _has("worker", "checkpoint_restore")
"""From 0.36, a worker that is restored from a checkpoint makes a new NIXL agent."""


def probed(home: Home) -> Iterator[tuple[str, Sign]]:
    """The names that this file probes for, each with the builds that must have it."""
    yield home.scheduler.seam("is_bidirectional_kv_xfer_enabled"), release(VLLM, ">=0.21")
    yield (
        home.metadata.seam("NixlAgentMetadata.physical_blocks_per_logical_kv_block"),
        release(VLLM, ">=0.22,<0.36"),
    )
    yield home.metadata.seam("ReqMeta.dcp_size"), release(VLLM, ">=0.29")
    yield f"{_CONNECTORS}.utils:TransferTopology._engines", _has("worker", "transfer_topo")


def load_fields() -> set[str]:
    """The fields of a load. Older releases have no `pp_size` and no `dcp_size`."""
    return set((sys.modules.get(f"{_NIXL}.metadata") or sys.modules[_ONE]).ReqMeta.__annotations__)


def loads_last_turn(half: NixlScheduler) -> bool:
    return getattr(half, "is_bidirectional_kv_xfer_enabled", False)


def kernel_blocks(peer: RemoteRank) -> int:
    """Into how many blocks the peer's attention kernel splits one of its scheduler's."""
    return getattr(peer, "physical_blocks_per_logical_kv_block", 1)


def has_dcp(load: NixlLoad) -> bool:
    return getattr(load, "dcp_size", 1) > 1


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
