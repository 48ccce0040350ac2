"""Reports NIXL's failed loads as failures, once, after their last read.

Symptom: after a failed read, a hybrid model answers with wrong tokens. A request that reads from
two prefill ranks kills the engine.

Cause: the worker marks no blocks as failed on a model with sliding windows or state-space layers.
It calls a load finished at its first failed read, while another still writes to the blocks, and
again when that one ends.

Rule: a failed load reports all its blocks. It finishes once, when none of its reads is left. A load
of no blocks never finishes, so it is not kept.
"""

import queue
from collections.abc import Callable, Iterator
from types import ModuleType

from kv_patches.connectors.nixl import releases
from kv_patches.connectors.nixl.protocols import Handles, NixlStep, NixlWorker
from kv_patches.runtime import (
    VLLM,
    Cure,
    Hook,
    Patch,
    Side,
    Sign,
    defines,
    logger,
    members,
    mentions,
    own_class,
    state_of,
    wrap,
)
from kv_patches.transfer import load_failures

PACKAGE = "vllm.distributed.kv_transfer.kv_connector.v1"
SPLIT = f"{PACKAGE}.nixl.base_worker"
PACKAGED = f"{PACKAGE}.nixl.worker"
SINGLE = f"{PACKAGE}.nixl_connector"
CONNECTOR = f"{PACKAGE}.nixl.connector"


def _failing(worker: NixlWorker) -> Handles:
    """For `state_of`: the loads that have failed but not finished, with the handles not yet released."""
    return {}


def _report(worker: NixlWorker, request_id: str) -> None:
    if load := worker._recving_metadata.get(request_id):
        load_failures.report(worker, request_id, load.local_block_ids)


def _drain(failures: queue.Queue[str] | set[str]) -> Iterator[str]:
    """Takes the failed requests' ids out of the worker's queue, which in 0.18 is a set."""
    if isinstance(failures, set):
        while failures:
            yield failures.pop()
    else:
        while not failures.empty():
            yield failures.get_nowait()


def _on_failure(
    inner: Callable[[str, object], None], worker: NixlWorker, req_id: str, handle: object
) -> None:
    _report(worker, req_id)
    # A handshake fails on another thread, and has no handle. The worker's own queue brings it over.
    if handle is None:
        inner(req_id, handle)
        return
    unreleased = state_of(worker, _failing).setdefault(req_id, [])
    try:
        inner(req_id, handle)
    except Exception as error:
        logger.warning("kv-patches: NIXL has not released a failed read of %r: %r", req_id, error)
        unreleased.append(handle)


def _hold_failed_loads_back(
    inner: Callable[[Handles], set[str]], worker: NixlWorker, transfers: Handles
) -> set[str]:
    done = inner(transfers)
    # The push connector polls its sends with the same method.
    if transfers is not worker._recving_transfers:
        return done
    failing = state_of(worker, _failing)
    for request_id in _drain(worker._failed_recv_reqs):
        _report(worker, request_id)
        failing.setdefault(request_id, [])
    return done - failing.keys() if failing else done


def _release(worker: NixlWorker, handle: object) -> bool:
    """Whether the handle could be released. NIXL refuses that for a read that it cannot stop."""
    try:
        worker.nixl_wrapper.release_xfer_handle(handle)
    except Exception:
        return False
    return True


def _finish_failed_loads(
    inner: Callable[[], tuple[set[str], set[str]]], worker: NixlWorker
) -> tuple[set[str], set[str]]:
    sent, received = inner()
    failing = state_of(worker, _failing)
    for request_id, unreleased in list(failing.items()):
        unreleased[:] = [handle for handle in unreleased if not _release(worker, handle)]
        if unreleased or request_id in worker._recving_transfers:
            continue
        del failing[request_id]
        load = worker._recving_metadata.pop(request_id, None)
        if load is not None and any(load.local_block_ids):
            received.add(request_id)
    return sent, received


def _keep_no_empty_loads(worker: NixlWorker) -> None:
    def start(inner: Callable[[NixlStep], None], metadata: NixlStep) -> None:
        inner(metadata)
        for request_id, load in metadata.reqs_to_recv.items():
            if not load.local_block_ids:
                worker._recving_metadata.pop(request_id, None)

    wrap(worker, "start_load_kv", start)


def _hook(module_name: str, class_name: str, when: Sign) -> Hook:
    def apply(module: ModuleType) -> None:
        worker = own_class(module, class_name)
        wrap(worker, "_handle_failed_transfer", _on_failure)
        wrap(worker, "_pop_done_transfers", _hold_failed_loads_back)
        wrap(worker, "get_finished", _finish_failed_loads)

    seams = members(
        class_name,
        "_handle_failed_transfer(req_id, handle)",
        "_pop_done_transfers(transfers)",
        "get_finished()",
        "_recving_metadata",
        "_recving_transfers",
        "_failed_recv_reqs",
        "nixl_wrapper",
    )
    return Hook(module_name, apply, seams, when)


PATCH = Patch(
    name="worker.nixl-failures",
    symptom="With NIXL, a failed load yields wrong tokens on a hybrid model, or kills the engine",
    upstream=(
        "https://github.com/vllm-project/vllm/issues/54518",
        Cure("https://github.com/vllm-project/vllm/pull/56104"),
    ),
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
        *releases.on_each("worker", _keep_no_empty_loads, "start_load_kv(metadata)"),
        *load_failures.hooks(CONNECTOR, "NixlBaseConnector", when=defines(SPLIT)),
        *load_failures.hooks(CONNECTOR, "NixlConnector", when=defines(PACKAGED) & ~defines(SPLIT)),
        *load_failures.hooks(SINGLE, "NixlConnector", when=~defines(PACKAGED) & ~defines(SPLIT)),
    ),
    needs=load_failures.NEEDS,
    connector="NixlConnector",
    messages=("not found in recving_metadata list", "NIXL transfer failure"),
    cause="A read from the prefill server failed, and the worker reports that too early, twice or not at all",
    side=Side.DECODE,
)
