"""Reports NIXL's failed loads as failures, once, after their last read.

Symptom: after a failed read, a hybrid model answers with wrong tokens. A request that reads from
two prefill ranks kills the engine.

Cause: the worker marks no blocks as failed on a model with sliding windows or state-space layers.
It calls a load finished at its first failed read, while another still writes to the blocks, and
again when that one ends.

Rule: a failed load reports all its blocks. It finishes once, when none of its reads is left.
"""

import queue
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.connectors import cache_groups
from kv_patches.connectors.unreported import Unreported
from kv_patches.runtime import (
    VLLM,
    Hook,
    Patch,
    defines,
    logger,
    members,
    mentions,
    own_class,
    with_arguments,
)

PACKAGE = "vllm.distributed.kv_transfer.kv_connector.v1"
SPLIT = f"{PACKAGE}.nixl.base_worker"
PACKAGED = f"{PACKAGE}.nixl.worker"
SINGLE = f"{PACKAGE}.nixl_connector"


def _failing(worker: Any) -> dict[str, list[Any]]:
    """The loads that have failed but not finished, each with the handles that NIXL would not release."""
    return vars(worker).setdefault("_kv_patches_failing", {})


def _report_blocks(worker: Any, request_id: str) -> None:
    if load := worker._recving_metadata.get(request_id):
        Unreported.of(worker).add(request_id, load.local_block_ids)


def _drain(failures: queue.Queue[str] | set[str]) -> Iterator[str]:
    """In 0.18 they are a set."""
    if isinstance(failures, set):
        while failures:
            yield failures.pop()
    else:
        while not failures.empty():
            yield failures.get_nowait()


@with_arguments
def _on_failure(wrapped: Any, worker: Any, req_id: Any, handle: Any) -> None:
    _report_blocks(worker, req_id)
    # A handshake fails on another thread, and has no handle. The worker's own queue brings it over.
    if handle is None:
        wrapped(req_id, handle)
        return
    unreleased = _failing(worker).setdefault(req_id, [])
    try:
        wrapped(req_id, handle)
    except Exception as error:
        logger.warning("kv-patches: NIXL has not released a failed read of %r: %r", req_id, error)
        unreleased.append(handle)


@with_arguments
def _hold_failed_loads_back(wrapped: Any, worker: Any, transfers: Any, *args: Any, **kwargs: Any) -> set[str]:
    done = wrapped(transfers, *args, **kwargs)
    # The push connector polls its sends with the same method.
    if transfers is not worker._recving_transfers:
        return done
    failing = _failing(worker)
    for request_id in _drain(worker._failed_recv_reqs):
        _report_blocks(worker, request_id)
        failing.setdefault(request_id, [])
    return done - failing.keys() if failing else done


def _release(worker: Any, handle: Any) -> bool:
    """NIXL refuses to release a read that it cannot stop."""
    try:
        worker.nixl_wrapper.release_xfer_handle(handle)
    except Exception:
        return False
    return True


def _finish_failed_loads(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> tuple[set[str], set[str]]:
    sent, received = wrapped(*args, **kwargs)
    failing = _failing(worker)
    for request_id, unreleased in list(failing.items()):
        unreleased[:] = [handle for handle in unreleased if not _release(worker, handle)]
        if unreleased or request_id in worker._recving_transfers:
            continue
        del failing[request_id]
        load = worker._recving_metadata.pop(request_id, None)
        if load is not None and any(load.local_block_ids):
            received.add(request_id)
    return sent, received


def _failed_blocks(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> set[int]:
    return wrapped(*args, **kwargs) | Unreported.of(worker).take_blocks()


def _hook(module_name: str, class_name: str, when: Any) -> Hook:
    def apply(module: ModuleType) -> None:
        for name, wrapper in {
            "_handle_failed_transfer": _on_failure,
            "_pop_done_transfers": _hold_failed_loads_back,
            "get_finished": _finish_failed_loads,
            "get_block_ids_with_load_errors": _failed_blocks,
        }.items():
            wrapt.wrap_function_wrapper(own_class(module, class_name), name, wrapper)

    seams = members(
        class_name,
        "_handle_failed_transfer(req_id, handle)",
        "_pop_done_transfers(transfers)",
        "get_finished()",
        "get_block_ids_with_load_errors()",
        "_recving_metadata",
        "_recving_transfers",
        "_failed_recv_reqs",
        "nixl_wrapper",
    )
    return Hook(module_name, apply, seams, when)


PATCH = Patch(
    name="worker.nixl-failures",
    symptom="With NIXL, a failed load yields wrong tokens on a hybrid model, or kills the engine",
    upstream=("https://github.com/vllm-project/vllm/issues/54518",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.30"),
    not_needed={
        "the NIXL worker reports failures by request": mentions(
            f"{SPLIT}:NixlBaseConnectorWorker", "failed_recving"
        )
    },
    hooks=(
        _hook(SPLIT, "NixlBaseConnectorWorker", when=defines(SPLIT)),
        _hook(PACKAGED, "NixlConnectorWorker", when=defines(PACKAGED) & ~defines(SPLIT)),
        _hook(SINGLE, "NixlConnectorWorker", when=~defines(PACKAGED) & ~defines(SPLIT)),
        cache_groups.HOOK,
    ),
    messages=("not found in recving_metadata list", "NIXL transfer failure"),
)
