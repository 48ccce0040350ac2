"""Reports the failed loads of vllm-ascend's `MooncakeHybridConnector`.

Symptom: after "Failed to transfer KV cache" in the log, the request is answered with wrong tokens.

Cause: the receiving thread logs the error and marks the load as finished, and the connector has no
report of failures. A load that fails at once can also end before the worker has noted its start,
and is then never reported at all.

Rule: a failed read is recorded before its load is marked as finished, and after the load's start.
"""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Protocol, TypedDict

from kv_patches.runtime import (
    ASCEND,
    Hook,
    Patch,
    Side,
    defines,
    mentions,
    own_class,
    release,
    state_of,
    wrap,
)
from kv_patches.transfer import ascend_timeouts, load_failures

MODULE = "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_hybrid_connector"


class HybridWorker(Protocol):
    kv_recv_thread: threading.Thread | None


class HybridRead(TypedDict):
    request_id: str
    local_block_ids: list[list[int]]


class _Receiver:
    """Links a receiving thread to its worker."""

    def __init__(self, thread: threading.Thread) -> None:
        self.worker: HybridWorker | None = None
        self.starting_loads = threading.Lock()


def _start_loads(inner: Callable[[], None], worker: HybridWorker) -> None:
    if worker.kv_recv_thread is None:
        return inner()
    receiver = state_of(worker.kv_recv_thread, _Receiver)
    with receiver.starting_loads:
        receiver.worker = worker
        return inner()


def _read(inner: Callable[[HybridRead], None], thread: threading.Thread, req_meta: HybridRead) -> None:
    try:
        # A load of nothing only releases the prefill rank, and stock's read raises at it.
        if req_meta["local_block_ids"]:
            inner(req_meta)
    except Exception:
        receiver = state_of(thread, _Receiver)
        with receiver.starting_loads:
            load_failures.report(receiver.worker, req_meta["request_id"], req_meta["local_block_ids"])
        raise


def _apply(module: ModuleType) -> None:
    for name in ("_transfer_kv_cache", "_transfer_kv_cache_all_groups"):
        wrap(own_class(module, "KVCacheRecvingThread"), name, _read)
    wrap(own_class(module, "MooncakeConnectorWorker"), "start_load_kv", _start_loads)


PATCH = Patch(
    name="worker.ascend-hybrid-failures",
    symptom="With vllm-ascend's MooncakeHybridConnector, a failed load yields wrong tokens",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/7401",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.23"),
    not_needed={
        "this build has no hybrid connector": ~defines(MODULE) & release(ASCEND, "<0.20"),
        "the connector reports failed loads": mentions(MODULE, "failed_recving")
        | mentions(MODULE, "invalid_block_ids"),
    },
    hooks=(
        Hook(
            MODULE,
            _apply,
            seams=(
                "KVCacheRecvingThread._transfer_kv_cache(req_meta)",
                "KVCacheRecvingThread._transfer_kv_cache_all_groups(req_meta)",
                "MooncakeConnectorWorker.start_load_kv(metadata)",
                "MooncakeConnectorWorker.kv_recv_thread",
            ),
        ),
        *load_failures.hooks(MODULE, "MooncakeConnector"),
        ascend_timeouts.HOOK,
    ),
    needs=load_failures.NEEDS,
    connector="MooncakeHybridConnector",
    messages=(
        "Failed to transfer KV cache for request",
        "MooncakeConnector finish req not in reqs to process",
    ),
    cause="A read from the prefill server failed or ended early, and the connector reports no failures",
    side=Side.DECODE,
)
