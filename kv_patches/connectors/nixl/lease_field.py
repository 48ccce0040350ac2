"""The optional field by which a hand-off names its lease, and its way to the decode workers.

It is text, since some routers turn numbers into floats: a random id, then a digest of each rank's NIXL agent.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Protocol

from kv_patches.connectors.nixl import releases
from kv_patches.connectors.nixl.protocols import NixlLoad, NixlStep, NixlWorker
from kv_patches.runtime import Hook, own_class, wrap

FIELD = "kv_patches_lease"
_FINISHED = "kv_patches_finished"
_MAX_LENGTH = 16384


class _Batch(Protocol):
    finished_req_ids: set[str]


def digest(agent_metadata: bytes) -> str:
    """A short digest of a NIXL agent, which differs for each start of a worker."""
    return hashlib.blake2b(agent_metadata, digest_size=6).hexdigest()


def write(lease_id: str, agents: Iterable[str]) -> str:
    return ".".join((lease_id, *agents))


class LeasedId(str):
    """A load's `remote.request_id` in a worker. The load itself takes no attribute in the newest releases."""

    lease_id: str
    agents: frozenset[str]
    has_reconnected = False
    is_unwanted = False
    """Its request has ended, so the scheduler will free the load's blocks without caching them."""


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


def _add_finished(inner: Callable[[_Batch], NixlStep], scheduler_output: _Batch) -> NixlStep:
    step = inner(scheduler_output)
    if scheduler_output.finished_req_ids:
        vars(step)[_FINISHED] = scheduler_output.finished_req_ids
    return step


def _take_from_step(worker: NixlWorker, inner: Callable[[NixlStep], None], metadata: NixlStep) -> None:
    # Before the worker has the step's own loads, since a new request may have a finished one's id.
    for request_id in vars(metadata).get(_FINISHED, ()):
        load = worker._recving_metadata.get(request_id)
        if load is not None and (lease := lease_of(load)) is not None:
            lease.is_unwanted = True
    for request_id, text in vars(metadata).get(FIELD, {}).items():
        remote = metadata.reqs_to_recv[request_id].remote
        remote.request_id = lease = LeasedId(remote.request_id)
        lease.lease_id, *agents = text.split(".")
        lease.agents = frozenset(agents)
    inner(metadata)


def _in_worker(worker: NixlWorker) -> None:
    wrap(worker, "start_load_kv", functools.partial(_take_from_step, worker))


def _in_scheduler(half: object) -> None:
    wrap(half, "build_connector_meta", _add_finished)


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
    *releases.on_each("worker", _in_worker, "start_load_kv(metadata)", "_recving_metadata"),
    *releases.on_each("scheduler", _in_scheduler, "build_connector_meta(scheduler_output)"),
)
