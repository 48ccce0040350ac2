"""The part of `omni.abort-leak` for stages that stream chunks from their scheduler.

A request that is aborted in mid-stream gets a marker in the adapter's queue of sends. When the sending
thread reaches it, the request's chunks are all put, and none of a successor with the same id is. So
that is where they are discarded, and where the count of chunks starts again.
"""

from collections.abc import Iterable, Mapping
from enum import Enum

from kv_patches.engine.added_fields import ABORTED
from kv_patches.omni.connectors import releases
from kv_patches.omni.connectors.aborts import ABORTS
from kv_patches.omni.connectors.protocols import ChunkAdapter, OmniRequest, OmniScheduler
from kv_patches.runtime import Inner

_RequestIds = str | Iterable[str] | None


def _mark(
    adapter: ChunkAdapter, request_ids: _RequestIds, status: Enum, requests: Mapping[str, OmniRequest]
) -> _RequestIds:
    """Returns `request_ids` in a form that can be read again."""
    if status.name != "FINISHED_ABORTED":
        return request_ids
    if not isinstance(request_ids, str | None):
        request_ids = list(request_ids)
    names = [request_ids] if isinstance(request_ids, str) else request_ids
    for request in [requests[name] for name in (requests if names is None else names) if name in requests]:
        if not request.is_finished() and not _may_end_by_abort(request):
            adapter._pending_save_reqs.append({ABORTED: request.external_req_id})
            with adapter._save_cond:
                adapter._save_cond.notify()
    return request_ids


def _may_end_by_abort(request: OmniRequest) -> bool:
    """vLLM aborts a request at a stop string and at the end of its streamed input, and its chunks are
    still wanted. For these, only the orchestrator knows a real abort."""
    return bool(request.resumable or (request.sampling_params and request.sampling_params.stop))


def finish_in_adapter(
    inner: Inner[object],
    adapter: ChunkAdapter,
    request_ids: _RequestIds,
    finished_status: Enum,
    requests: Mapping[str, OmniRequest] | None = None,
) -> object:
    return inner(_mark(adapter, request_ids, finished_status, requests or {}), finished_status, requests)


def finish_in_scheduler(
    inner: Inner[object], scheduler: OmniScheduler, request_ids: _RequestIds, finished_status: Enum
) -> object:
    adapter = scheduler.chunk_transfer_adapter
    return inner(_mark(adapter, request_ids, finished_status, scheduler.requests), finished_status)


def discard(inner: Inner[object], adapter: ChunkAdapter, task: Mapping[str, str]) -> object:
    if ABORTED not in task:
        return inner(task)
    ABORTS.discard(task[ABORTED], adapter.connector)
    return None


def reset(inner: Inner[object], adapter: ChunkAdapter, task: Mapping[str, str]) -> object:
    """For releases that go on counting an aborted request's chunks."""
    result = inner(task)
    if ABORTED in task:
        releases.reset_sender(adapter, task[ABORTED])
    return result
