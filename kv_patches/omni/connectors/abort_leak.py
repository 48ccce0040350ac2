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
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.omni.connectors import abort_notices, aborted_chunks, pool_cleanup, shm_cleanup
from kv_patches.omni.connectors.abort_notices import ABORT_CALL, DIFFUSION_SENDS
from kv_patches.omni.connectors.aborts import Aborts
from kv_patches.omni.connectors.keys import owner, split_pool_key
from kv_patches.omni.connectors.places import SHARED_MEMORY, SHM, TE, TRANSFER_ENGINE
from kv_patches.runtime import OMNI, Hook, Intervention, Patch, own_class, with_arguments

DISCARDED = Intervention(
    "omni_aborted_payloads", "Unread payloads discarded because their request was aborted"
)
ABORTS = Aborts(functools.partial(DISCARDED.record, "%r"))

ADMIT_CALL = "kv_patches_keep_payloads"


# The senders.


def _discard_segments(connector: Any, request_id: str) -> int:
    return shm_cleanup.segments_of(connector).remove(lambda segment: segment.owner == request_id)


def _discard_buffers(connector: Any, request_id: str) -> int:
    keys = [
        key for key in pool_cleanup.pool_keys(connector, request_id) if split_pool_key(key)[1] == request_id
    ]
    for key in keys:
        connector.cleanup(key)
    return len(keys)


def _watch_puts(name: str, discard: Callable[[Any, str], int], module: ModuleType) -> None:
    @with_arguments
    def watch(wrapped: Any, connector: Any, from_stage: str, to_stage: str, put_key: str, data: Any) -> Any:
        result = wrapped(from_stage, to_stage, put_key, data)
        ABORTS.note_put(connector, discard, owner(str(put_key), from_stage, to_stage))
        return result

    wrapt.wrap_function_wrapper(own_class(module, name), "put", watch)


def _apply_to_shared_memory(module: ModuleType) -> None:
    shm_cleanup.install(module)
    _watch_puts(SHM, _discard_segments, module)


# A stage's engine and workers.


def _abort_in_stage(core: Any, request_ids: list[str]) -> None:
    ABORTS.abort(request_ids)
    core.collective_rpc(ABORT_CALL, args=(request_ids,))


@with_arguments
def _add_request(wrapped: Any, core: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    # Only vllm-omni's requests have the second id, and plain vLLM may run beside it.
    names = (request.request_id, vars(request).get("external_req_id"))
    if reused := [name for name in names if name in ABORTS]:
        ABORTS.admit(reused)
        core.collective_rpc(ADMIT_CALL, args=(reused,))
    return wrapped(request, *args, **kwargs)


def _apply_to_core(module: ModuleType) -> None:
    core = own_class(module, "EngineCore")
    setattr(core, ABORT_CALL, _abort_in_stage)
    wrapt.wrap_function_wrapper(core, "add_request", _add_request)


def _apply_to_worker(module: ModuleType) -> None:
    worker = own_class(module, "WorkerBase")
    setattr(worker, ABORT_CALL, lambda _worker, request_ids: ABORTS.abort(request_ids))
    setattr(worker, ADMIT_CALL, lambda _worker, request_ids: ABORTS.admit(request_ids))


def _apply_to_diffusion_worker(module: ModuleType) -> None:
    # It puts within a step and takes calls between steps, so there is nothing to remember.
    def discard(_worker: Any, request_ids: list[str]) -> None:
        for request_id in request_ids:
            ABORTS.discard(request_id)

    setattr(own_class(module, "DiffusionWorker"), ABORT_CALL, discard)


PATCH = Patch(
    name="omni.abort-leak",
    symptom="Aborted requests leave their payloads in /dev/shm or in the sender's pool until it is full",
    upstream=(),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={},
    hooks=(
        Hook(SHARED_MEMORY, _apply_to_shared_memory, shm_cleanup.SEAMS),
        Hook(
            TRANSFER_ENGINE,
            functools.partial(_watch_puts, TE, _discard_buffers),
            (f"{TE}.put(from_stage, to_stage, put_key, data)", *pool_cleanup.SEAMS),
        ),
        Hook(
            "vllm.v1.engine.core",
            _apply_to_core,
            ("EngineCore.add_request(request, ...)", "EngineCore.collective_rpc(method, timeout, args, ...)"),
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
    messages=("No space left on device", "Pool exhausted, cannot put data size"),
)
