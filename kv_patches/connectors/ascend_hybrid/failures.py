"""Reports the failed loads of vllm-ascend's `MooncakeHybridConnector`.

Symptom: after "Failed to transfer KV cache" in the log, the request is answered with wrong tokens.

Cause: the receiving thread logs the error and marks the load as finished, and the connector has no
report of failures. A load that fails at once can also end before the worker has noted its start,
and is then never reported at all.

Rule: a failed read is recorded before its load is marked as finished, and after the load's start.
"""

import threading
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.connectors import cache_groups
from kv_patches.connectors.unreported import Unreported
from kv_patches.runtime import ASCEND, Hook, Patch, mentions, own_class, with_arguments

MODULE = "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_hybrid_connector"

_starting = threading.Lock()


def _start_loads(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> Any:
    with _starting:
        return wrapped(*args, **kwargs)


@with_arguments
def _read(wrapped: Any, thread: Any, req_meta: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return wrapped(req_meta, *args, **kwargs)
    except Exception:
        with _starting:
            Unreported.of(thread).add(req_meta["request_id"], req_meta["local_block_ids"])
        raise


def _failed_blocks(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> set[int]:
    blocks, thread = wrapped(*args, **kwargs), connector.connector_worker.kv_recv_thread
    if thread is None or _reports_by_request(connector, thread):
        return blocks
    return blocks | Unreported.of(thread).take_blocks()


def _failed_requests(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> Any:
    results, thread = wrapped(*args, **kwargs), connector.connector_worker.kv_recv_thread
    if thread is not None and _reports_by_request(connector, thread):
        results.failed_recving.update(Unreported.of(thread).take())
    return results


def _reports_by_request(connector: Any, thread: Any) -> bool:
    """From vLLM 0.30, the scheduler refuses failed blocks on a model with several cache groups."""
    return hasattr(connector, "get_transfer_results") and len(thread.kv_cache_config.kv_cache_groups) > 1


def _apply(module: ModuleType) -> None:
    for name in ("_transfer_kv_cache", "_transfer_kv_cache_all_groups"):
        wrapt.wrap_function_wrapper(own_class(module, "KVCacheRecvingThread"), name, _read)
    wrapt.wrap_function_wrapper(own_class(module, "MooncakeConnectorWorker"), "start_load_kv", _start_loads)
    connector = own_class(module, "MooncakeConnector")
    wrapt.wrap_function_wrapper(connector, "get_block_ids_with_load_errors", _failed_blocks)


def _apply_by_request(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(
        own_class(module, "MooncakeConnector"), "get_transfer_results", _failed_requests
    )


PATCH = Patch(
    name="worker.ascend-hybrid-failures",
    symptom="With vllm-ascend's MooncakeHybridConnector, a failed load yields wrong tokens",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/7401",),
    engine=ASCEND,
    offered=">=0.26",
    tested=ASCEND.tested(),
    not_needed={
        "the connector reports failed loads": mentions(MODULE, "failed_recving")
        | mentions(MODULE, "invalid_block_ids")
    },
    hooks=(
        Hook(
            MODULE,
            _apply,
            seams=(
                "KVCacheRecvingThread._transfer_kv_cache(req_meta)",
                "KVCacheRecvingThread._transfer_kv_cache_all_groups(req_meta)",
                "KVCacheRecvingThread.kv_cache_config",
                "MooncakeConnectorWorker.start_load_kv(metadata)",
                "MooncakeConnectorWorker.kv_recv_thread",
                "MooncakeConnector.connector_worker",
                "MooncakeConnector.get_block_ids_with_load_errors()",
            ),
        ),
        Hook(
            MODULE,
            _apply_by_request,
            seams=("MooncakeConnector.get_transfer_results(finished_req_ids)",),
            when=cache_groups.FAILURES_BY_REQUEST,
        ),
        cache_groups.HOOK,
    ),
    messages=(
        "Failed to transfer KV cache for request",
        "MooncakeConnector finish req not in reqs to process",
    ),
)
