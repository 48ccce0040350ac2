"""The optional field by which a hand-off names its lease, and its way to the decode workers.

It is text, since some routers turn numbers into floats: a random id, then a digest of each rank's NIXL agent.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType

from kv_patches.connectors.nixl import releases
from kv_patches.connectors.nixl.protocols import NixlLoad, NixlStep, NixlWorker
from kv_patches.runtime import Hook, own_class, wrap

FIELD = "kv_patches_lease"
_MAX_LENGTH = 16384


def digest(agent_metadata: bytes) -> str:
    """It differs for each start of a worker."""
    return hashlib.blake2b(agent_metadata, digest_size=6).hexdigest()


def write(lease_id: str, agents: Iterable[str]) -> str:
    return ".".join((lease_id, *agents))


class LeasedId(str):
    """A load's `remote.request_id` in a worker. The load itself takes no attribute in the newest releases."""

    lease_id: str
    agents: frozenset[str]
    has_reconnected = False


def lease_of(load: NixlLoad) -> LeasedId | None:
    return load.remote.request_id if isinstance(load.remote.request_id, LeasedId) else None


def _add_to_step(
    inner: Callable[[str, object, Mapping[str, object]], None],
    step: NixlStep,
    request_id: str,
    local_block_ids: object,
    kv_transfer_params: Mapping[str, object],
) -> None:
    inner(request_id, local_block_ids, kv_transfer_params)
    if isinstance(text := kv_transfer_params.get(FIELD), str) and text:
        vars(step).setdefault(FIELD, {})[request_id] = text[:_MAX_LENGTH]


def _take_from_step(inner: Callable[[NixlStep], None], metadata: NixlStep) -> None:
    for request_id, text in vars(metadata).get(FIELD, {}).items():
        remote = metadata.reqs_to_recv[request_id].remote
        remote.request_id = lease = LeasedId(remote.request_id)
        lease.lease_id, *agents = text.split(".")
        lease.agents = frozenset(agents)
    inner(metadata)


def _in_worker(worker: NixlWorker) -> None:
    wrap(worker, "start_load_kv", _take_from_step)


def _in_step(module: ModuleType) -> None:
    wrap(own_class(module, "NixlConnectorMetadata"), "add_new_req_to_recv", _add_to_step)


_STEP_SEAMS = (
    "NixlConnectorMetadata.add_new_req_to_recv(request_id, local_block_ids, kv_transfer_params)",
    "NixlConnectorMetadata.reqs_to_recv",
    *(f"RemoteMeta.{name}" for name in ("block_ids", "engine_id", "request_id", "host", "port")),
    "ReqMeta.local_block_ids",
    "ReqMeta.remote",
)
HOOKS = (
    *(Hook(home.step.partition(":")[0], _in_step, _STEP_SEAMS, home.when) for home in releases.HOMES),
    *releases.on_each("worker", _in_worker, "start_load_kv(metadata)"),
)
