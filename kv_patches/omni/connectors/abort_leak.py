"""An aborted request leaves nothing in /dev/shm or in a sender's pool.

Symptom: /dev/shm or the pool fills up on a server whose clients disconnect.
Cause: a payload is freed by being read, and nobody reads for an aborted request. Its sender may have
finished with it already, or may put more in the step after the abort.
Rule: the orchestrator tells every stage which requests it has aborted or answered (see `abort_notices`), and
each process of the stage discards their payloads (see `aborts`). A scheduler that aborts a request in
mid-stream also discards its chunks (see `aborted_chunks`).

An abort in a stage's engine is not enough to go by: a stop string ends a request in the same way,
and the next stage still needs that payload.
"""

from kv_patches.engine.added_fields import DISCARD_PAYLOADS, KEEP_PAYLOADS
from kv_patches.omni.connectors import releases
from kv_patches.omni.connectors.aborts import ABORTS, Discard
from kv_patches.omni.connectors.declaration import SHM, TE, declare
from kv_patches.omni.connectors.keys import owner, pool_keys, split_pool_key
from kv_patches.omni.connectors.protocols import (
    OmniRequest,
    PutResult,
    SharedMemoryConnector,
    StageCore,
    TransferEngineConnector,
)
from kv_patches.omni.connectors.segments import Segments
from kv_patches.runtime import Inner, Message, Side, state_of


def discard_segments(connector: SharedMemoryConnector, request_id: str) -> int:
    return state_of(connector, Segments).remove(lambda segment: segment.owner == request_id)


def discard_buffers(connector: TransferEngineConnector, request_id: str) -> int:
    keys = [key for key in pool_keys(connector, request_id) if split_pool_key(key)[1] == request_id]
    for key in keys:
        connector.cleanup(key)
    return len(keys)


def note_put(
    discard: Discard, inner: Inner[PutResult], connector: object, from_stage: str, to_stage: str, put_key: str
) -> PutResult:
    result = inner(from_stage, to_stage, put_key)
    ABORTS.note_put(connector, discard, owner(str(put_key), from_stage, to_stage))
    return result


def _call_workers(core: StageCore, name: str, request_ids: list[str]) -> None:
    """A call that fails on one worker leaves the others' replies unread, and a later step takes them for
    its own. So this one cannot fail, even on a worker that does not have the package."""

    # Nested, so that it is pickled as code and names no module.
    def call(worker: object, name: str, request_ids: list[str]) -> None:
        if method := getattr(worker, name, None):
            method(request_ids)

    core.collective_rpc(call, args=(name, request_ids))


def admit(inner: Inner[None], core: StageCore, request: OmniRequest) -> None:
    """A new request with the id of an aborted one keeps its payloads."""
    if reused := [
        name for name in (request.request_id, releases.external_id(request)) if name and name in ABORTS
    ]:
        ABORTS.admit(reused)
        _call_workers(core, KEEP_PAYLOADS, reused)
    inner(request)


def _abort_in_stage(core: StageCore, request_ids: list[str]) -> None:
    # The abort itself came before this call. A request that still runs is a new one with the same id.
    requests = core.scheduler.requests
    ended = [name for name in request_ids if not (request := requests.get(name)) or request.is_finished()]
    ABORTS.abort(ended)
    _call_workers(core, DISCARD_PAYLOADS, ended)


def add_core_call(core: type) -> None:
    setattr(core, DISCARD_PAYLOADS, _abort_in_stage)


def add_worker_calls(worker: type) -> None:
    setattr(worker, DISCARD_PAYLOADS, lambda _worker, request_ids: ABORTS.abort(request_ids))
    setattr(worker, KEEP_PAYLOADS, lambda _worker, request_ids: ABORTS.admit(request_ids))


def add_diffusion_worker_call(worker: type) -> None:
    # It puts within a step and takes calls between steps, so there is nothing to remember.
    def discard(_worker: object, request_ids: list[str]) -> None:
        for request_id in request_ids:
            ABORTS.discard(request_id)

    setattr(worker, DISCARD_PAYLOADS, discard)


PATCH = declare(
    name="omni.abort-leak",
    symptom="Aborted requests leave their payloads in /dev/shm or in the sender's pool until it is full",
    messages=(
        Message("No space left on device", connector=SHM, is_common=True),
        Message("Pool exhausted, cannot put data size", connector=TE),
    ),
    # One knows this sender's segments. The other keeps a payload whole if it is discarded in mid-write.
    needs=("omni.shm-cleanup", "omni.buffer-overrun"),
    cause="A payload is freed by being read, and nobody reads for an aborted request",
    side=Side.BOTH,
    connector=SHM,
    other_connectors=(TE,),
)
