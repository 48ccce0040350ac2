"""The part of `omni.abort-leak` for stages that stream chunks from their scheduler.

A request that is aborted in mid-stream gets a marker in the adapter's queue of sends. When the sending
thread reaches it, the request's chunks are all put, and none of a successor with the same id is. So
that is where they are discarded, and where the count of chunks starts again.
"""

import functools
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.omni.connectors.aborts import Aborts
from kv_patches.omni.connectors.places import PACKAGE
from kv_patches.runtime import Hook, defines, mentions, own_class, with_arguments

_MODULE = f"{PACKAGE}.transfer_adapter.chunk_transfer_adapter"
_ADAPTER = "OmniChunkTransferAdapter"
_MARKER = "kv_patches_aborted"

_TOLD_OF_ABORTS = defines(f"{_MODULE}:{_ADAPTER}.finish_requests")
_RESETS_ON_ABORT = mentions(f"{_MODULE}:{_ADAPTER}.finish_requests", "cleanup_sender")


def _mark(adapter: Any, request_ids: Any, status: Any, requests: dict[str, Any]) -> Any:
    """Returns `request_ids` in a form that can be read again."""
    if request_ids is not None and not isinstance(request_ids, str):
        request_ids = list(request_ids)
    if adapter is None or status.name != "FINISHED_ABORTED":
        return request_ids
    names = (
        requests if request_ids is None else [request_ids] if isinstance(request_ids, str) else request_ids
    )
    for request in [requests[name] for name in names if name in requests]:
        if not request.is_finished() and not _may_end_by_abort(request):
            adapter._pending_save_reqs.append({_MARKER: request.external_req_id})
            with adapter._save_cond:
                adapter._save_cond.notify()
    return request_ids


def _may_end_by_abort(request: Any) -> bool:
    """vLLM aborts a request at a stop string and at the end of its streamed input, and its chunks are
    still wanted. For these, only the orchestrator knows a real abort."""
    params = getattr(request, "sampling_params", None)
    return bool(request.resumable or (params and params.stop))


def _apply_to_sends(aborts: Aborts, reset: bool, module: ModuleType) -> None:
    @with_arguments
    def send(wrapped: Any, adapter: Any, task: Any, *args: Any, **kwargs: Any) -> Any:
        if _MARKER not in task:
            return wrapped(task, *args, **kwargs)
        aborts.discard(task[_MARKER], adapter.connector)
        return adapter.cleanup_sender(task[_MARKER]) if reset else None

    wrapt.wrap_function_wrapper(own_class(module, _ADAPTER), "_send_single_request", send)


def _apply_to_adapter(module: ModuleType) -> None:
    @with_arguments
    def finish(
        wrapped: Any, adapter: Any, request_ids: Any, finished_status: Any, requests: Any = None
    ) -> Any:
        return wrapped(
            _mark(adapter, request_ids, finished_status, requests or {}), finished_status, requests
        )

    wrapt.wrap_function_wrapper(own_class(module, _ADAPTER), "finish_requests", finish)


def _apply_to_scheduler(module: ModuleType) -> None:
    @with_arguments
    def finish(wrapped: Any, scheduler: Any, request_ids: Any, finished_status: Any) -> Any:
        adapter = scheduler.chunk_transfer_adapter
        return wrapped(_mark(adapter, request_ids, finished_status, scheduler.requests), finished_status)

    wrapt.wrap_function_wrapper(own_class(module, "OmniARScheduler"), "finish_requests", finish)


def hooks(aborts: Aborts) -> tuple[Hook, ...]:
    sends = (
        f"{_ADAPTER}._send_single_request(task)",
        f"{_ADAPTER}.cleanup_sender(external_req_id)",
        f"{_ADAPTER}.connector",
        f"{_ADAPTER}._pending_save_reqs",
        f"{_ADAPTER}._save_cond",
        "vllm.v1.request:Request.resumable",
        "vllm.v1.request:Request.sampling_params",
        "vllm.v1.request:RequestStatus.FINISHED_ABORTED",
    )
    return (
        Hook(_MODULE, functools.partial(_apply_to_sends, aborts, False), sends, _RESETS_ON_ABORT),
        Hook(_MODULE, functools.partial(_apply_to_sends, aborts, True), sends, ~_RESETS_ON_ABORT),
        Hook(
            _MODULE,
            _apply_to_adapter,
            (f"{_ADAPTER}.finish_requests(request_ids, finished_status, requests)",),
            when=_TOLD_OF_ABORTS,
        ),
        Hook(
            "vllm_omni.core.sched.omni_ar_scheduler",
            _apply_to_scheduler,
            (
                "OmniARScheduler.finish_requests(request_ids, finished_status)",
                "OmniARScheduler.chunk_transfer_adapter",
                "OmniARScheduler.requests",
            ),
            when=~_TOLD_OF_ABORTS,
        ),
    )
