"""Has a layerwise prefill server send a request's own KV, once, though it preempts and reuses blocks.

1. A request that resumes is sent from its new block table. Stock appends that table to itself.
2. A request whose last chunk has been sent is not sent again. The decode server runs it by then.
   Neither is a leg that the proxy repeats, which has the name of a load that is complete.
3. With context parallelism a rank can be done before the last chunk. So there a request that resumes
   leaves out the blocks that it has sent.
4. A thread writes the layers after their step, and the scheduler frees blocks without asking it. So a step
   waits for any queued write that reads a block which the step was given, as `saves` says. After
   `LONGEST_WAIT_S` that write's request fails instead.
"""

import functools
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from kv_patches.connectors.ascend_layerwise import signals, writes
from kv_patches.connectors.ascend_layerwise.protocols import (
    LayerwiseHalf,
    LayerwiseStep,
    LayerwiseWorker,
    LayerWriter,
)
from kv_patches.engine.added_fields import LOAD_NAME
from kv_patches.engine.protocols import Request, Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import SaveHolds
from kv_patches.runtime import Inner, logger, state_of
from kv_patches.scheduler import releases
from kv_patches.transfer import saves

LONGEST_WAIT_S = 120.0
"""The engine gives a step up for dead after 300 s, by default."""
_POLL_S = 0.001


class _SentSoFar:
    def __init__(self, request: Request) -> None:
        self.sent_tokens, self.is_complete = 0, False


class Sends:
    """The scheduler's side."""

    def __init__(self, half: LayerwiseHalf, scheduler: Scheduler) -> None:
        self._requests, self._half = scheduler.requests, half
        self._sizes = half.vllm_config.parallel_config
        self._sent: OrderedDict[str, bool] = OrderedDict()

    def admit(self, admit: Inner[None], request: Request) -> None:
        admit(request)
        if state_of(request, _SentSoFar).is_complete:
            self._half._reqs_need_send_layerwise.pop(request.request_id, None)

    def build(self, build: Inner[LayerwiseStep], scheduler_output: SchedulerOutput) -> LayerwiseStep:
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
        # A last chunk comes first, so that no other leg writes beside it.
        for request_id, chunk in sorted(metadata.requests.items(), key=lambda each: not each[1].chunk_finish):
            if isinstance(name := self._requests[request_id].kv_transfer_params.get(LOAD_NAME), str):
                setattr(chunk, LOAD_NAME, name)
                if (leg := name + signals.shared_id(request_id)) in self._sent:
                    del metadata.requests[request_id]
                elif chunk.chunk_finish:
                    self._sent[leg] = True
                    if len(self._sent) > writes.REMEMBERED:
                        self._sent.popitem(last=False)
        return metadata


def allocations_of(connector: Any, scheduler: Scheduler) -> saves.Allocations | None:
    is_decode = connector.connector_scheduler.vllm_config.kv_transfer_config.is_kv_consumer
    return None if is_decode else saves.Allocations()


class QueuedWrites:
    """One rank's. Its thread takes them in order."""

    def __init__(self, queue: object, writer: LayerWriter) -> None:
        self._writer, self._holds, self._deadline = writer, SaveHolds(), 0.0
        self._queued, self._ended = 0, -1
        self.step_blocks: dict[str, set[int]] = {}
        """The blocks that the current step sends, by request."""

    def put(self, put: Inner[None]) -> None:
        put()
        self._queued += 1

    def get(self, get: Inner[object]) -> object:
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


def holds_of(connector: Any) -> SaveHolds | None:
    writer = connector.connector_worker.kv_send_layer_thread
    return None if writer is None else state_of(writer.send_queue, QueuedWrites).holds()


def start_step(start: Inner[None], worker: LayerwiseWorker, metadata: LayerwiseStep) -> None:
    if worker.kv_send_layer_thread is not None:
        queued = state_of(worker.kv_send_layer_thread.send_queue, QueuedWrites)
        # Not every runner of vllm-ascend calls `handle_preemptions`.
        saves.before_writes(queued.holds(), metadata)
        for request_id, chunk in metadata.requests.items():
            queued.step_blocks[request_id] = set().union(*chunk.local_block_ids)
    start(metadata)
