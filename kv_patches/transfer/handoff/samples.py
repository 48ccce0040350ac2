"""Gives the KV of one load to every request that has the same hand-off and the same prompt.

Those are the `n` samples of a body, the equal prompts of a list, and a leg that a router has sent again.
A prefill server frees its blocks after one read. So the first request, the reader, loads them, and the
workers copy its blocks to the others (`block_copies`). To the scheduler each of those is a load too.

1. The others are given blocks once the reader has some, so in the order in which stock gives them.
2. The reader does not run until each has its copy. It would move its window and change its recurrent state.
3. If the reader is aborted while another needs its KV, it ends only after the copies.
4. If its load fails, so do theirs.
5. The reader stops waiting if only its own blocks can make room for the next request, or if a sample has
   not reached the engine in time. Those that are left compute the prompt.
"""

import copy
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any, Protocol

from kv_patches.runtime import Intervention, members, wrap
from kv_patches.scheduler import releases
from kv_patches.transfer.handoff import block_copies
from kv_patches.transfer.handoff.block_copies import Pairs

COPIED = Intervention("shared_loads", "Requests that got a copy of the KV that another request had loaded")
PATIENCE_SECONDS = 5
"""How long a landed load waits for a sample to arrive, or for an idle scheduler to admit one."""
_LOADING = "WAITING_FOR_REMOTE_KVS"


class Sample(Protocol):
    request_id: str
    status: Any


class SharedLoad:
    """One reader's load, and the other requests that wait for it."""

    def __init__(self, readers: int) -> None:
        self.missing = readers - 1
        """How many have yet to arrive."""
        self.tokens: int | None = None
        """How many the load covers. None until the reader has blocks, and 0 if it loads nothing."""
        self.is_over = False
        self.landed_at: float | None = None
        self.is_reader_aborted = False
        self.queued: list[Sample] = []
        self.allocated: list[Sample] = []
        self.copying: list[Sample] = []

    def offer(self, request: Sample, num_computed_tokens: int) -> tuple[int | None, bool]:
        """The result of `get_num_new_matched_tokens` for a request that waits for a copy."""
        if request not in self.queued:
            return 0, False
        if self.tokens is None:
            return None, False
        tokens = max(0, self.tokens - num_computed_tokens)
        return tokens, tokens > 0

    def others(self) -> list[Sample]:
        return [*self.queued, *self.allocated, *self.copying]


class Sharing:
    """One connector's shared loads. Its wrappers are on only while there are any."""

    def __init__(self, scheduler: Any, connector: object) -> None:
        self._scheduler, self._connector = scheduler, connector
        self._loads: dict[Sample, SharedLoad] = {}
        self._unsent: dict[Sample, Pairs] = {}
        self._sent: list[Sample] = []
        """The copies in the step that is being planned."""
        self._in_flight: list[tuple[object, list[Sample]]] = []
        self._failed: list[Sample] = []
        self._ended: list[Sample] = []
        """These two go to the scheduler with the next step's output."""
        self._idle_steps = 0
        self._wrappers: ExitStack | None = None
        self._depth = scheduler.vllm_config.parallel_config.pipeline_parallel_size + 1

    def expect(self, reader: Sample, load: SharedLoad) -> None:
        self._loads[reader] = load
        self._watch()

    def join(self, reader: Sample, load: SharedLoad, request: Sample) -> bool:
        """Queues `request` for a copy. False if the reader's blocks cannot give just the prompt's KV."""
        if load.is_over or not self._is_sound(reader, load):
            return False
        load.queued.append(request)
        self.expect(reader, load)
        self._hold_back(reader, load)
        return True

    def on_alloc(self, load: SharedLoad, request: Sample, is_copied: bool) -> None:
        if request in load.queued:
            load.queued.remove(request)
            load.allocated += [request] * is_copied
        elif is_copied:
            # From 0.36 a connector may hear of the blocks some steps after its offer.
            self._failed.append(request)
            self._ended.append(request)
            self._watch()

    def _watch(self) -> None:
        if self._wrappers is None:
            self._wrappers = stack = ExitStack()
            stack.enter_context(wrap(self._scheduler, "schedule", self._schedule))
            stack.enter_context(wrap(self._connector, "build_connector_meta", self._tell_workers))
            stack.enter_context(wrap(self._scheduler, "update_from_output", self._end_step))
            stack.enter_context(wrap(self._scheduler, "finish_requests", self._finish))

    def _is_sound(self, reader: Sample, load: SharedLoad) -> bool:
        if _has_ended(reader) or reader.request_id in self._scheduler.failed_recving_kv_req_ids:
            return False
        return load.tokens is None or (load.tokens > 0 and reader.status.name == _LOADING)

    def _hold_back(self, reader: Sample, load: SharedLoad) -> None:
        """Keeps the reader from running, by hiding its finished load from the scheduler until `_let_go`."""
        if reader.request_id in (landed := self._scheduler.finished_recving_kv_req_ids):
            landed.remove(reader.request_id)
            load.landed_at = time.monotonic()

    def _let_go(self, reader: Sample) -> None:
        load = self._loads.pop(reader)
        self._failed += load.allocated + load.copying
        self._ended += load.allocated
        load.is_over, load.queued, load.allocated, load.copying = True, [], [], []
        if load.landed_at is not None and not _has_ended(reader):
            self._scheduler.finished_recving_kv_req_ids.add(reader.request_id)
        if load.is_reader_aborted:
            self._scheduler.finish_requests(reader.request_id, type(reader.status).FINISHED_ABORTED)

    def _settle(self) -> None:
        for reader, load in list(self._loads.items()):
            if reader not in self._loads:
                continue
            self._ended += [each for each in load.allocated if _has_ended(each)]
            load.queued, load.allocated = _unfinished(load.queued), _unfinished(load.allocated)
            is_sound = self._is_sound(reader, load)
            if is_sound:
                self._hold_back(reader, load)
            if is_sound and load.landed_at is not None:
                self._unsent.update({each: self._pairs(reader, each) for each in load.allocated})
                load.copying, load.allocated = load.copying + load.allocated, []
            expects_more = load.missing and not (load.is_reader_aborted or _is_overdue(load))
            if not (is_sound and (expects_more or _unfinished(load.others()))):
                self._let_go(reader)

    def _own_blocks(self, request: Sample) -> list[list[tuple[int, int]]]:
        """For each cache group, the place and the id of each block that is no prefix hit."""
        groups = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        return [
            [(at, each.block_id) for at, each in enumerate(group) if not (each.is_null or each.block_hash)]
            for group in groups
        ]

    def _pairs(self, reader: Sample, request: Sample) -> Pairs:
        groups = self._scheduler.kv_cache_manager.get_blocks(reader.request_id).blocks
        return [
            [(group[at].block_id, block) for at, block in own if at < len(group) and not group[at].is_null]
            for group, own in zip(groups, self._own_blocks(request), strict=True)
        ]

    def _tell_workers(self, inner: Callable[[], object]) -> object:
        metadata = inner()
        if self._unsent:
            copies = {request.request_id: pairs for request, pairs in self._unsent.items()}
            setattr(metadata, block_copies.FIELD, copies)
            self._sent, self._unsent = list(self._unsent), {}
        return metadata

    def _schedule(self, inner: Callable[[], object]) -> object:
        batch = inner()
        if self._sent:
            self._in_flight.append((batch, self._sent))
            self._sent = []
        return batch

    def _end_step(
        self, inner: Callable[[Any, Any], object], scheduler_output: Any, model_runner_output: Any
    ) -> object:
        copied: list[Sample] = []
        if self._in_flight and self._in_flight[0][0] is scheduler_output:
            _, copied = self._in_flight.pop(0)
            self._ended += copied
        results = inner(scheduler_output, self._with_our_reports(model_runner_output))
        for request in copied:
            COPIED.record("request %r", request.request_id)
        for load in self._loads.values():
            load.copying = [each for each in load.copying if each not in copied]
        self._settle()
        self._make_room(scheduler_output)
        if self._wrappers and not (self._loads or self._unsent or self._in_flight or self._ended):
            self._wrappers.close()
            self._wrappers, self._failed = None, []
        return results

    def _with_our_reports(self, output: Any) -> Any:
        from vllm.v1.outputs import KVConnectorOutput

        failed, ended, self._failed, self._ended = _unfinished(self._failed), self._ended, [], []
        if not (failed or ended):
            return output
        # The engine shares one empty output among its steps.
        output, report = copy.copy(output), copy.copy(output.kv_connector_output) or KVConnectorOutput()
        blocks = {block for each in failed for group in self._own_blocks(each) for _, block in group}
        report.invalid_block_ids = blocks.union(report.invalid_block_ids)
        report.finished_recving = {each.request_id for each in ended}.union(report.finished_recving or ())
        output.kv_connector_output = report
        return output

    def _make_room(self, batch: Any) -> None:
        """Lets the readers go once the engine has been idle for long enough to have all its freed blocks."""
        scheduler = self._scheduler
        is_busy = batch.total_num_scheduled_tokens or scheduler.running or self._unsent or self._in_flight
        self._idle_steps = (
            0 if is_busy or scheduler.pause_state.name == "PAUSED_ALL" else self._idle_steps + 1
        )
        if self._idle_steps <= 2 * self._depth:
            return
        held = {reader: load for reader, load in self._loads.items() if load.landed_at is not None}
        for reader, load in held.items():
            # Any other status is a wait for something else, such as a grammar.
            is_queued = any(each.status.name == "WAITING" for each in load.queued)
            if is_queued and (_is_overdue(load) or self._lacks_room(held)):
                self._idle_steps = 0
                self._let_go(reader)
                break

    def _lacks_room(self, held: Collection[Sample]) -> bool:
        """Whether the scheduler is idle for lack of blocks, and not for a lookup or a load under way."""
        scheduler = self._scheduler
        landed = {each.request_id for each in held} | scheduler.finished_recving_kv_req_ids
        needs = [0]
        for each in scheduler.requests.values():
            if each.status.name == _LOADING and each.request_id not in landed:
                return False
            if each.status.name in ("WAITING", "PREEMPTED"):
                needs.append(
                    releases.blocks_needed(scheduler, each, each.num_computed_tokens, each.num_tokens)
                )
        # Schedulers keep margins of their own. Where this misses one, the reader waits until it is overdue.
        return bool(
            2 * (max(needs) + len(held)) > scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        )

    def _finish(self, inner: Callable[[Any, Any], object], request_ids: Any, finished_status: Any) -> object:
        """Puts off the abort of a reader whose KV others need. `request_ids` is None for all requests."""
        names = [request_ids] if isinstance(request_ids, str) else request_ids
        ending = dict.fromkeys(self._scheduler.requests if names is None else names)
        for reader, load in self._loads.items():
            if reader.request_id not in ending:
                continue
            is_needed = any(each.request_id not in ending for each in _unfinished(load.others()))
            if is_needed and finished_status.name == "FINISHED_ABORTED":
                load.is_reader_aborted = True
                del ending[reader.request_id]
            elif load.landed_at is not None:
                # Or the scheduler would keep its blocks for a report that has already come.
                self._scheduler.finished_recving_kv_req_ids.add(reader.request_id)
        result = inner(None if names is None else list(ending), finished_status)
        self._settle()
        return result


def _has_ended(request: Sample) -> bool:
    return bool(request.status.is_finished(request.status))


def _unfinished(requests: Iterable[Sample]) -> list[Sample]:
    return [each for each in requests if not _has_ended(each)]


def _is_overdue(load: SharedLoad) -> bool:
    return load.landed_at is not None and time.monotonic() > load.landed_at + PATIENCE_SECONDS


SEAMS = (
    *members(
        "Scheduler",
        "schedule(...)",
        "update_from_output(scheduler_output, model_runner_output)",
        "finish_requests(request_ids, finished_status)",
        *("finished_recving_kv_req_ids", "failed_recving_kv_req_ids", "kv_cache_manager"),
        *("pause_state", "requests", "running", "vllm_config"),
    ),
    f"{releases.CONNECTOR}.build_connector_meta(scheduler_output)",
    f"{releases.MANAGER}.get_blocks(request_id)",
    *releases.BLOCK_COUNT_SEAMS,
    f"{releases.OUTPUT}:SchedulerOutput.total_num_scheduled_tokens",
    *members(releases.STATUS, _LOADING, "WAITING", "PREEMPTED", "FINISHED_ABORTED", "is_finished"),
    *members("vllm.v1.core.kv_cache_utils:KVCacheBlock", "block_id", "block_hash", "is_null"),
    *members("vllm.v1.outputs:KVConnectorOutput", "finished_recving", "invalid_block_ids"),
    "vllm.config.parallel:ParallelConfig.pipeline_parallel_size",
    "vllm.v1.core.sched.interface:PauseState.PAUSED_ALL",
)
