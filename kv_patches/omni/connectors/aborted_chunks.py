"""The part of `omni.abort-leak` for stages that stream chunks from their scheduler.

A request that is aborted in mid-stream gets a marker in the adapter's queue of sends. When the sending
thread reaches it, the request's chunks are all put, and none of a successor with the same id is. So
that is where they are discarded, and where the count of chunks starts again.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from types import ModuleType
from typing import Protocol

from kv_patches.omni.connectors.aborts import Aborts
from kv_patches.omni.connectors.engine_names import PACKAGE
from kv_patches.runtime import Hook, defines, members, mentions, own_class, wrap

_MODULE = f"{PACKAGE}.transfer_adapter.chunk_transfer_adapter"
_ADAPTER = "OmniChunkTransferAdapter"
_MARKER = "kv_patches_aborted"

_TOLD_OF_ABORTS = defines(f"{_MODULE}:{_ADAPTER}.finish_requests")
_RESETS_ON_ABORT = mentions(f"{_MODULE}:{_ADAPTER}.finish_requests", "cleanup_sender")
_CAN_RESET = defines(f"{_MODULE}:{_ADAPTER}.cleanup_sender")
_SENDER_STATE = ("put_req_chunk", "request_payload", "code_prompt_token_ids")


_RequestIds = str | Iterable[str] | None


class _StopStrings(Protocol):
    stop: list[str] | None


class _StreamingRequest(Protocol):
    external_req_id: str
    resumable: bool
    sampling_params: _StopStrings | None

    def is_finished(self) -> bool: ...


class _ChunkAdapter(Protocol):
    connector: object
    _pending_save_reqs: deque[dict[str, str]]
    _save_cond: threading.Condition

    def cleanup_sender(self, external_req_id: str) -> None: ...


class _StreamingScheduler(Protocol):
    chunk_transfer_adapter: _ChunkAdapter | None
    requests: Mapping[str, _StreamingRequest]


def _mark(
    adapter: _ChunkAdapter, request_ids: _RequestIds, status: Enum, requests: Mapping[str, _StreamingRequest]
) -> _RequestIds:
    """Returns `request_ids` in a form that can be read again."""
    if status.name != "FINISHED_ABORTED":
        return request_ids
    if request_ids is None:
        names = list(requests)
    elif isinstance(request_ids, str):
        names = [request_ids]
    else:
        names = request_ids = list(request_ids)
    for request in [requests[name] for name in names if name in requests]:
        if not request.is_finished() and not _may_end_by_abort(request):
            adapter._pending_save_reqs.append({_MARKER: request.external_req_id})
            with adapter._save_cond:
                adapter._save_cond.notify()
    return request_ids


def _may_end_by_abort(request: _StreamingRequest) -> bool:
    """vLLM aborts a request at a stop string and at the end of its streamed input, and its chunks are
    still wanted. For these, only the orchestrator knows a real abort."""
    return bool(request.resumable or (request.sampling_params and request.sampling_params.stop))


def _reset(adapter: _ChunkAdapter, external_req_id: str) -> None:
    adapter.cleanup_sender(external_req_id)


def _reset_by_hand(adapter: _ChunkAdapter, external_req_id: str) -> None:
    """0.18.0rc1 has only `cleanup`, which also replaces a queue that another thread reads."""
    for name in _SENDER_STATE:
        getattr(adapter, name).pop(external_req_id, None)


def _apply_to_sends(
    aborts: Aborts, reset: Callable[[_ChunkAdapter, str], None] | None, module: ModuleType
) -> None:
    def send(inner: Callable[[object], object], adapter: _ChunkAdapter, task: Mapping[str, str]) -> object:
        if _MARKER not in task:
            return inner(task)
        aborts.discard(task[_MARKER], adapter.connector)
        if reset:
            reset(adapter, task[_MARKER])
        return None

    wrap(own_class(module, _ADAPTER), "_send_single_request", send)


def _apply_to_adapter(module: ModuleType) -> None:
    def finish(
        inner: Callable[..., object],
        adapter: _ChunkAdapter,
        request_ids: _RequestIds,
        finished_status: Enum,
        requests: Mapping[str, _StreamingRequest] | None = None,
    ) -> object:
        return inner(_mark(adapter, request_ids, finished_status, requests or {}), finished_status, requests)

    wrap(own_class(module, _ADAPTER), "finish_requests", finish)


def _apply_to_scheduler(module: ModuleType) -> None:
    def init(inner: Callable[[], None], scheduler: _StreamingScheduler) -> None:
        inner()
        if (adapter := scheduler.chunk_transfer_adapter) is None:
            return

        def finish(inner: Callable[..., object], request_ids: _RequestIds, finished_status: Enum) -> object:
            return inner(_mark(adapter, request_ids, finished_status, scheduler.requests), finished_status)

        wrap(scheduler, "finish_requests", finish)

    wrap(own_class(module, "OmniARScheduler"), "__init__", init)


def hooks(aborts: Aborts) -> tuple[Hook, ...]:
    sends = (
        f"{_ADAPTER}._send_single_request(task)",
        f"{_ADAPTER}.connector",
        f"{_ADAPTER}._pending_save_reqs",
        f"{_ADAPTER}._save_cond",
        "vllm_omni.request:OmniRequest.external_req_id",
        "vllm.sampling_params:SamplingParams.stop",
        "vllm.v1.request:Request.resumable",
        "vllm.v1.request:Request.sampling_params",
        "vllm.v1.request:RequestStatus.FINISHED_ABORTED",
    )
    return (
        Hook(_MODULE, functools.partial(_apply_to_sends, aborts, None), sends, _RESETS_ON_ABORT),
        Hook(
            _MODULE,
            functools.partial(_apply_to_sends, aborts, _reset),
            (*sends, f"{_ADAPTER}.cleanup_sender(external_req_id)"),
            when=~_RESETS_ON_ABORT & _CAN_RESET,
        ),
        Hook(
            _MODULE,
            functools.partial(_apply_to_sends, aborts, _reset_by_hand),
            (*sends, *members(_ADAPTER, *_SENDER_STATE)),
            when=~_RESETS_ON_ABORT & ~_CAN_RESET,
        ),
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
                "OmniARScheduler.__init__(...)",
                "OmniARScheduler.finish_requests(request_ids, finished_status)",
                "OmniARScheduler.chunk_transfer_adapter",
                "OmniARScheduler.requests",
            ),
            when=~_TOLD_OF_ABORTS,
        ),
    )
