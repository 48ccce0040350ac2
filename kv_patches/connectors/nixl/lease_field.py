"""The optional field by which a hand-off names its lease, and its way to the decode workers.

It is text, since some routers turn numbers into floats: a random id, then a digest of each rank's NIXL agent.
"""

import hashlib

from kv_patches.connectors.nixl.protocols import NixlLoad, NixlScheduler, NixlStep, NixlWorker
from kv_patches.engine.added_fields import FINISHED, LEASE
from kv_patches.engine.protocols import SchedulerOutput
from kv_patches.runtime import Inner

_MAX_LENGTH = 16384


def digest(agent_metadata: bytes) -> str:
    """A short digest of a NIXL agent, which differs for each start of a worker."""
    return hashlib.blake2b(agent_metadata, digest_size=6).hexdigest()


class LeasedId(str):
    """A load's `remote.request_id` in a worker. The load itself takes no attribute in the newest releases."""

    lease_id: str
    agents: frozenset[str]
    has_reconnected = False
    is_unwanted = False
    """Its request has ended, so the scheduler will free the load's blocks without caching them."""


def lease_of(load: NixlLoad) -> LeasedId | None:
    return load.remote.request_id if isinstance(load.remote.request_id, LeasedId) else None


def add_to_step(inner: Inner[NixlStep], half: NixlScheduler, scheduler_output: SchedulerOutput) -> NixlStep:
    leases = {
        request_id: text[:_MAX_LENGTH]
        for request_id, (request, *_) in half._reqs_need_recv.items()
        if isinstance(text := (request.kv_transfer_params or {}).get(LEASE), str) and text
    }
    step = inner(scheduler_output)
    if leases:
        vars(step)[LEASE] = leases
    if scheduler_output.finished_req_ids:
        vars(step)[FINISHED] = scheduler_output.finished_req_ids
    return step


def take_from_step(inner: Inner[None], worker: NixlWorker, metadata: NixlStep) -> None:
    # Before the worker has the step's own loads, since a new request may have a finished one's id.
    for request_id in vars(metadata).get(FINISHED, ()):
        load = worker._recving_metadata.get(request_id)
        if load is not None and (lease := lease_of(load)) is not None:
            lease.is_unwanted = True
    for request_id, text in vars(metadata).get(LEASE, {}).items():
        remote = metadata.reqs_to_recv[request_id].remote
        remote.request_id = lease = LeasedId(remote.request_id)
        lease.lease_id, *agents = text.split(".")
        lease.agents = frozenset(agents)
    inner(metadata)
