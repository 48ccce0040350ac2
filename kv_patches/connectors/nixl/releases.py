"""Where each release keeps the NIXL connector, and what else differs between them.

The push connector has classes of its own, and only `worker.nixl-failures` reaches it.
"""

import functools
import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, TypeVar

from kv_patches.connectors.nixl.protocols import NixlLoad, NixlWorker, RankKey
from kv_patches.runtime import Hook, Sign, defines, members, mentions, own_class, wrap
from kv_patches.runtime.signs import ALWAYS
from kv_patches.transfer import load_failures

Half = TypeVar("Half")


class Home(NamedTuple):
    """Each class as "module:Name"."""

    when: Sign
    connector: str
    scheduler: str
    worker: str
    step: str
    listener: str
    """The module whose thread answers on the side channel."""


_V1 = "vllm.distributed.kv_transfer.kv_connector.v1"
_ONE, _NIXL = f"{_V1}.nixl_connector", f"{_V1}.nixl"
_IS_PACKAGE, _IS_SPLIT = defines(f"{_NIXL}.worker"), defines(f"{_NIXL}.base_worker")
METADATA = f"{_NIXL}.metadata"
HOMES = (
    Home(
        _IS_SPLIT,
        f"{_NIXL}.connector:NixlPullConnector",
        f"{_NIXL}.pull_scheduler:NixlPullConnectorScheduler",
        f"{_NIXL}.pull_worker:NixlPullConnectorWorker",
        f"{METADATA}:NixlConnectorMetadata",
        f"{_NIXL}.base_scheduler",
    ),
    Home(
        _IS_PACKAGE & ~_IS_SPLIT,
        f"{_NIXL}.connector:NixlConnector",
        f"{_NIXL}.scheduler:NixlConnectorScheduler",
        f"{_NIXL}.worker:NixlConnectorWorker",
        f"{METADATA}:NixlConnectorMetadata",
        f"{_NIXL}.scheduler",
    ),
    Home(
        ~_IS_PACKAGE & ~_IS_SPLIT,
        f"{_ONE}:NixlConnector",
        f"{_ONE}:NixlConnectorScheduler",
        f"{_ONE}:NixlConnectorWorker",
        f"{_ONE}:NixlConnectorMetadata",
        _ONE,
    ),
)
_BASES = {
    "scheduler": f"{_NIXL}.base_scheduler:NixlBaseConnectorScheduler",
    "worker": f"{_NIXL}.base_worker:NixlBaseConnectorWorker",
}


def has(half: str, member: str) -> Sign:
    """A sign that this half of the connector, named by a field of `Home`, has the member."""
    return functools.reduce(operator.or_, (defines(f"{getattr(home, half)}.{member}") for home in HOMES))


def base_mentions(half: str, method: str, identifier: str) -> Sign:
    return mentions(f"{_BASES[half]}.{method}", identifier)


def on_each(
    half: str, install: Callable[[Half], object], *names: str, when: Sign = ALWAYS
) -> tuple[Hook, ...]:
    """Hooks that call `install` with each new scheduler half or worker. `names` are seams of its class.

    One may have alternatives, as in "old | new".
    """

    def on_init(inner: Callable[[], None], instance: Half) -> None:
        inner()
        install(instance)

    def hook(home: Home) -> Hook:
        module, _, name = getattr(home, half).partition(":")

        def apply(imported: ModuleType) -> None:
            wrap(own_class(imported, name), "__init__", on_init)

        seams = tuple(" | ".join(members(name, *each.split(" | "))) for each in ("__init__(...)", *names))
        return Hook(module, apply, seams, when & home.when)

    return tuple(map(hook, HOMES))


def reporting_failures() -> tuple[Hook, ...]:
    return tuple(hook for home in HOMES for hook in load_failures.hooks(*connector_of(home), when=home.when))


def connector_of(home: Home) -> tuple[str, str]:
    module, _, name = home.connector.partition(":")
    return module, name


RESTORES = has("worker", "checkpoint_restore")
"""From 0.36, a worker that is restored from a checkpoint makes a new NIXL agent."""
LIMIT = "kv_load_timeout"
_LEAST_DEFAULT_LIMIT = 10


def renews_leases(worker: NixlWorker) -> bool:
    return hasattr(worker, "_send_heartbeats")


def load_limit(worker: NixlWorker) -> float:
    """How many seconds a prefill server may be silent: two leases, or one where leases are not renewed."""
    from vllm import envs

    setting = worker.kv_transfer_config.get_from_extra_config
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


def first_rank(worker: NixlWorker, engine_id: str) -> RankKey | None:
    """The rank that every server has, as this release names it. None before a handshake with the engine."""
    for rank in worker._remote_agents.get(engine_id, ()):
        return 0 if isinstance(rank, int) else (0, 0)
    return None


FAILING = ("_failed_recv_reqs", "_recving_metadata")


def fail(worker: NixlWorker, request_id: str, load: NixlLoad) -> None:
    """Fails a load as a failed handshake does. It finishes once none of its reads is left."""
    if not any(load.local_block_ids):
        if worker._recving_metadata.get(request_id) is load:
            del worker._recving_metadata[request_id]
    elif isinstance(worker._failed_recv_reqs, set):
        worker._failed_recv_reqs.add(request_id)
    else:
        worker._failed_recv_reqs.put(request_id)


FORGETTING = (
    "engine_id",
    "dst_num_blocks",
    "_remote_agents",
    "transfer_topo | _tp_size",
    "transfer_topo | _block_size",
    "_cleanup_remote_engine(engine_id, log_eviction) | dst_xfer_side_handles",
)
TOPOLOGY = "vllm.distributed.kv_transfer.kv_connector.utils:TransferTopology._engines"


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
