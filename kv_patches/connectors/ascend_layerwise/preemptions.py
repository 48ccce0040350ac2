"""Has a layerwise prefill server send a request's own KV, once, though it preempts and reuses blocks.

1. A request that resumes is sent from its new block table. Stock appends that table to itself.
2. A request whose last chunk has been sent is not sent again. The decode server runs it by then.
3. With context parallelism a rank can be done before the last chunk. So there a request that resumes
   leaves out the blocks that it has sent.
4. A thread writes the layers after their step, and the scheduler frees blocks without asking it. So a step
   waits for any queued write that reads a block which the step was given, as `saves` says. After
   `LONGEST_WAIT_S` that write's request fails instead.
"""

import functools
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors.ascend_layerwise import writes
from kv_patches.connectors.ascend_layerwise.signals import CONNECTOR, HALF, MODULE, WORKER, WRITER
from kv_patches.engine.protocols import Request, Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import SaveHolds
from kv_patches.runtime import Hook, logger, members, own_class, state_of, wrap
from kv_patches.scheduler import releases
from kv_patches.transfer import saves

LONGEST_WAIT_S = 120.0
"""The engine gives a step up for dead after 300 s, by default."""
_POLL_S = 0.001
_PREPARE = "prepare_layerwise_step"


class _Chunk(Protocol):
    local_block_ids: list[list[int]]
    local_computed_tokens: int
    remote_cache_tokens: int
    chunk_finish: bool


class _Chunks(Protocol):
    requests: dict[str, _Chunk]


class _QueueWriter(Protocol):
    send_queue: object
    engine: Any


class _WritingWorker(Protocol):
    kv_send_layer_thread: _QueueWriter | None


class _SentSoFar:
    def __init__(self, request: Request) -> None:
        self.sent_tokens, self.is_complete = 0, False


class _Sends:
    """The scheduler's side."""

    def __init__(self, scheduler: Scheduler, half: Any) -> None:
        self._requests, self._half = scheduler.requests, half
        self._sizes = half.vllm_config.parallel_config
        wrap(half, "update_state_after_alloc", self._admit)
        wrap(half, "build_connector_meta", self._build)

    def _admit(self, admit: Callable[[Request], None], request: Request) -> None:
        admit(request)
        if state_of(request, _SentSoFar).is_complete:
            self._half._reqs_need_send_layerwise.pop(request.request_id, None)

    def _build(
        self, build: Callable[[SchedulerOutput], _Chunks], scheduler_output: SchedulerOutput
    ) -> _Chunks:
        metadata, cached = build(scheduler_output), scheduler_output.scheduled_cached_reqs
        for request_id, chunk in metadata.requests.items():
            if request_id in releases.resumed_requests(cached):
                # In place, since the connector's own note of the request has the same list.
                tables = cached.new_block_ids[cached.req_ids.index(request_id)]
                chunk.local_block_ids[:] = map(list, tables or ())
            progress = state_of(self._requests[request_id], _SentSoFar)
            if self._sizes.prefill_context_parallel_size * self._sizes.decode_context_parallel_size > 1:
                chunk.remote_cache_tokens = max(chunk.remote_cache_tokens, progress.sent_tokens)
            progress.sent_tokens = max(progress.sent_tokens, chunk.local_computed_tokens)
            progress.is_complete = chunk.chunk_finish
        return metadata


def _start(scheduler: Scheduler, connector: Any) -> None:
    if not connector.connector_scheduler.vllm_config.kv_transfer_config.is_kv_consumer:
        _Sends(scheduler, connector.connector_scheduler)
        saves.allocations(scheduler, connector)


class _QueuedWrites:
    """One rank's. Its thread takes them in order."""

    def __init__(self, writer: _QueueWriter) -> None:
        self._writer, self._holds, self._deadline = writer, SaveHolds(), 0.0
        self._queued, self._ended = 0, -1
        self.step_blocks: dict[str, set[int]] = {}
        """The blocks that the current step sends, by request."""
        wrap(writer.send_queue, "put", self._put)
        wrap(writer.send_queue, "get", self._get)

    def _put(self, put: Callable[[], None]) -> None:
        put()
        self._queued += 1

    def _get(self, get: Callable[[], object]) -> object:
        self._ended += 1
        return get()

    def holds(self) -> SaveHolds:
        """Between two steps, when the earlier one has queued all of its layers."""
        self._deadline = time.monotonic() + LONGEST_WAIT_S
        is_over = functools.partial(self._has_ended, self._queued)
        while self.step_blocks:
            request_id, blocks = self.step_blocks.popitem()
            self._holds.watch(
                request_id, blocks, is_over, functools.partial(self._finish, request_id, is_over)
            )
        return self._holds

    def _has_ended(self, count: int) -> bool:
        return self._ended >= count

    def _finish(self, request_id: str, is_over: Callable[[], bool]) -> None:
        while not is_over():
            if time.monotonic() >= self._deadline:
                logger.warning(
                    "kv-patches: request %r fails, since a step needs its unsent blocks", request_id
                )
                writes.fail(self._writer, request_id)
                return
            time.sleep(_POLL_S)


def _holds_of(connector: Any) -> SaveHolds | None:
    writer = connector.connector_worker.kv_send_layer_thread
    return None if writer is None else state_of(writer, _QueuedWrites).holds()


def _follow_queue(init: Callable[[], None], writer: _QueueWriter) -> None:
    init()
    state_of(writer, _QueuedWrites)


def _start_step(start: Callable[[_Chunks], None], worker: _WritingWorker, metadata: _Chunks) -> None:
    if worker.kv_send_layer_thread is not None:
        queued = state_of(worker.kv_send_layer_thread, _QueuedWrites)
        # Not every runner of vllm-ascend calls `handle_preemptions`.
        saves.before_writes(queued.holds(), metadata)
        for request_id, chunk in metadata.requests.items():
            queued.step_blocks[request_id] = set().union(*chunk.local_block_ids)
    start(metadata)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, WRITER), "__init__", _follow_queue)
    # The method that turns the step's block ids into the kernel's. From 0.35, `start_load_kv` comes later.
    worker = own_class(module, WORKER)
    wrap(worker, _PREPARE if hasattr(worker, _PREPARE) else "start_load_kv", _start_step)


_SCHEDULER_SEAMS = (
    "Scheduler.requests",
    f"{CONNECTOR}.connector_scheduler",
    *members(
        f"{MODULE}:{HALF}",
        "vllm_config",
        "update_state_after_alloc(request, ...)",
        "build_connector_meta(scheduler_output)",
        "_reqs_need_send_layerwise",
    ),
    *members(f"{MODULE}:ReqMeta", "local_computed_tokens", "remote_cache_tokens", "chunk_finish"),
    *members(f"{releases.OUTPUT}:CachedRequestData", "req_ids", "new_block_ids"),
)
_WORKER_SEAMS = (
    *members(WRITER, "__init__(...)", "send_queue"),
    f"{WORKER}.{_PREPARE}(metadata) | {WORKER}.start_load_kv(metadata)",
    f"{WORKER}.kv_send_layer_thread",
    f"{CONNECTOR}.connector_worker",
    "ReqMeta.local_block_ids",
)
HOOKS = (
    saves.scheduler_hook(CONNECTOR, _start, _SCHEDULER_SEAMS),
    *saves.worker_hooks(CONNECTOR, _holds_of),
    Hook(MODULE, _apply, _WORKER_SEAMS),
)
