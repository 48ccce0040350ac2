"""An aborted request leaves nothing in /dev/shm or in a sender's pool.

Symptom: /dev/shm or the pool fills up on a server whose clients disconnect.
Cause: a payload is freed by being read, and nobody reads for an aborted request. Its sender may have
finished with it already, or may put more in the step after the abort.
Rule: the orchestrator tells every stage which live requests it has aborted (see `abort_notices`), and
each process of the stage discards their payloads (see `aborts`). A scheduler that aborts a request in
mid-stream also discards its chunks (see `aborted_chunks`).

An abort in a stage's engine is not enough to go by: a stop string ends a request in the same way,
and the next stage still needs that payload.
"""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Protocol

from kv_patches.omni.connectors import abort_notices, aborted_chunks
from kv_patches.omni.connectors.abort_notices import ABORT_CALL, DIFFUSION_SENDS
from kv_patches.omni.connectors.aborts import Aborts, Discard
from kv_patches.omni.connectors.engine_names import (
    SHARED_MEMORY,
    SHM,
    TE,
    TRANSFER_ENGINE,
    Put,
    PutResult,
    SharedMemoryConnector,
    TransferEngineConnector,
    pool_keys,
)
from kv_patches.omni.connectors.keys import owner, split_pool_key
from kv_patches.omni.connectors.segments import Segments
from kv_patches.runtime import (
    OMNI,
    Hook,
    Intervention,
    Message,
    Patch,
    Side,
    members,
    own_class,
    state_of,
    wrap,
)

DISCARDED = Intervention(
    "omni_aborted_payloads", "Unread payloads discarded because their request was aborted"
)
ABORTS = Aborts(functools.partial(DISCARDED.record, "%r"))

ADMIT_CALL = "kv_patches_keep_payloads"


# The senders.


def _discard_segments(connector: SharedMemoryConnector, request_id: str) -> int:
    return state_of(connector, Segments).remove(lambda segment: segment.owner == request_id)


def _discard_buffers(connector: TransferEngineConnector, request_id: str) -> int:
    keys = [key for key in pool_keys(connector, request_id) if split_pool_key(key)[1] == request_id]
    for key in keys:
        connector.cleanup(key)
    return len(keys)


def _watch_puts(name: str, discard: Discard, module: ModuleType) -> None:
    def put(inner: Put, connector: object, from_stage: str, to_stage: str, put_key: str) -> PutResult:
        result = inner(from_stage, to_stage, put_key)
        ABORTS.note_put(connector, discard, owner(str(put_key), from_stage, to_stage))
        return result

    wrap(own_class(module, name), "put", put)


# A stage's engine and workers.


class _AdmittedRequest(Protocol):
    request_id: str

    def is_finished(self) -> bool: ...


class _CoreScheduler(Protocol):
    requests: Mapping[str, _AdmittedRequest]


class _StageCore(Protocol):
    scheduler: _CoreScheduler

    def collective_rpc(self, method: Callable[..., None], *, args: tuple[object, ...]) -> object: ...


def _call_workers(core: _StageCore, name: str, request_ids: list[str]) -> None:
    """A call that fails on one worker leaves the others' replies unread, and a later step takes them for
    its own. So this one cannot fail, even on a worker that does not have the package."""

    # Nested, so that it is pickled as code and names no module.
    def call(worker: object, name: str, request_ids: list[str]) -> None:
        if method := getattr(worker, name, None):
            method(request_ids)

    core.collective_rpc(call, args=(name, request_ids))


class _ReusedIdWatch:
    """Made at a stage's first abort, so no other engine pays for it."""

    def __init__(self, core: _StageCore) -> None:
        self._core = core
        wrap(core, "add_request", self._add_request)

    def _add_request(self, inner: Callable[[_AdmittedRequest], None], request: _AdmittedRequest) -> None:
        # A stage's core may make plain vLLM requests, which have no second id.
        names = (request.request_id, vars(request).get("external_req_id"))
        if reused := [name for name in names if name and name in ABORTS]:
            ABORTS.admit(reused)
            _call_workers(self._core, ADMIT_CALL, reused)
        inner(request)


def _abort_in_stage(core: _StageCore, request_ids: list[str]) -> None:
    state_of(core, _ReusedIdWatch)
    # The abort itself came before this call. A request that still runs is a new one with the same id.
    requests = core.scheduler.requests
    ended = [name for name in request_ids if not (request := requests.get(name)) or request.is_finished()]
    ABORTS.abort(ended)
    _call_workers(core, ABORT_CALL, ended)


def _apply_to_core(module: ModuleType) -> None:
    setattr(own_class(module, "EngineCore"), ABORT_CALL, _abort_in_stage)


def _apply_to_worker(module: ModuleType) -> None:
    worker = own_class(module, "WorkerBase")
    setattr(worker, ABORT_CALL, lambda _worker, request_ids: ABORTS.abort(request_ids))
    setattr(worker, ADMIT_CALL, lambda _worker, request_ids: ABORTS.admit(request_ids))


def _apply_to_diffusion_worker(module: ModuleType) -> None:
    # It puts within a step and takes calls between steps, so there is nothing to remember.
    def discard(_worker: object, request_ids: list[str]) -> None:
        for request_id in request_ids:
            ABORTS.discard(request_id)

    setattr(own_class(module, "DiffusionWorker"), ABORT_CALL, discard)


_PUT = "put(from_stage, to_stage, put_key, data)"

PATCH = Patch(
    name="omni.abort-leak",
    symptom="Aborted requests leave their payloads in /dev/shm or in the sender's pool until it is full",
    upstream=(),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={},
    hooks=(
        Hook(SHARED_MEMORY, functools.partial(_watch_puts, SHM, _discard_segments), members(SHM, _PUT)),
        Hook(
            TRANSFER_ENGINE,
            functools.partial(_watch_puts, TE, _discard_buffers),
            members(TE, _PUT, "cleanup(request_id)", "_local_buffers", "_local_buffers_lock"),
        ),
        Hook(
            "vllm.v1.engine.core",
            _apply_to_core,
            (
                "EngineCore.add_request(request, ...)",
                "EngineCore.collective_rpc(method, timeout, args, ...)",
                "EngineCore.scheduler",
                "vllm.v1.core.sched.scheduler:Scheduler.requests",
                "vllm.v1.request:Request.is_finished()",
                "vllm_omni.request:OmniRequest.external_req_id",
            ),
        ),
        Hook("vllm.v1.worker.worker_base", _apply_to_worker, ("WorkerBase",)),
        Hook(
            "vllm_omni.diffusion.worker.diffusion_worker",
            _apply_to_diffusion_worker,
            ("DiffusionWorker",),
            when=DIFFUSION_SENDS,
        ),
        *abort_notices.HOOKS,
        *aborted_chunks.hooks(ABORTS),
    ),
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
