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
from collections.abc import Collection, Iterable
from enum import Enum
from typing import Any

from kv_patches.engine import added_fields, addresses
from kv_patches.engine.protocols import Request, Scheduler, SchedulerOutput
from kv_patches.runtime import Inner, Intervention, members, state_of, wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.places import Places
from kv_patches.transfer.handoff.block_copies import Pairs

COPIED = Intervention("shared_loads", "Requests that got a copy of the KV that another request had loaded")
PATIENCE_SECONDS = 5
"""How long a landed load waits for a sample to arrive, or for an idle scheduler to admit one."""
LOADING = "WAITING_FOR_REMOTE_KVS"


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
        self.queued: dict[Request, None] = {}
        self.allocated: list[Request] = []
        self.copying: list[Request] = []

    def offer(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """The result of `get_num_new_matched_tokens` for a request that waits for a copy."""
        if request not in self.queued:
            return 0, False
        if self.tokens is None:
            return None, False
        tokens = max(0, self.tokens - num_computed_tokens)
        return tokens, tokens > 0

    def others(self) -> list[Request]:
        return _unfinished([*self.queued, *self.allocated, *self.copying])

    def is_overdue(self) -> bool:
        return self.landed_at is not None and time.monotonic() > self.landed_at + PATIENCE_SECONDS


class Sharing:
    """A scheduler's shared loads. It has a place in the steps only while a reader of one has blocks."""

    def __init__(self, scheduler: Scheduler, connector: object) -> None:
        """The workers of `connector` make the copies."""
        self._scheduler, self._connector = scheduler, connector
        self._loads: dict[Request, SharedLoad] = {}
        self._watched: dict[Request, SharedLoad] = {}
        """Those whose reader has been given blocks or aborted. Nothing happens to the others in a step."""
        self._unsent: dict[Request, Pairs] = {}
        self._sent: list[Request] = []
        """The copies in the step that is being planned."""
        self._in_flight: list[tuple[SchedulerOutput, list[Request]]] = []
        self._failed: list[Request] = []
        self._ended: list[Request] = []
        """These two go to the scheduler with the next step's output."""
        self._idle_steps = 0
        self._places = state_of(scheduler, Places)
        self._depth = scheduler.vllm_config.parallel_config.pipeline_parallel_size + 1

    def expect(self, reader: Request, load: SharedLoad) -> None:
        self._loads[reader] = load
        self.watch(reader)

    def watch(self, reader: Request) -> None:
        load = self._loads.get(reader)
        if load and (load.tokens is not None or load.is_reader_aborted or reader.is_finished()):
            self._watched[reader] = load
            self._take_places()

    def join(self, reader: Request, load: SharedLoad, request: Request) -> bool:
        """Queues `request` for a copy. False if the reader's blocks cannot give just the prompt's KV."""
        if load.is_over or not self._is_sound(reader, load):
            return False
        load.queued[request] = None
        self.expect(reader, load)
        self._hold_back(reader, load)
        return True

    def on_alloc(self, load: SharedLoad, request: Request, is_copied: bool) -> None:
        if request in load.queued:
            del load.queued[request]
            load.allocated += [request] * is_copied
        elif is_copied:
            # From 0.36 a connector may hear of the blocks some steps after its offer.
            self._failed.append(request)
            self._ended.append(request)
            self._take_places()

    def _take_places(self) -> None:
        if self._add_reports not in self._places.before_output:
            self._places.after_pass.append(self._note_step)
            self._places.before_output.append(self._add_reports)
            self._places.after_output.append(self._end_step)

    def _is_sound(self, reader: Request, load: SharedLoad) -> bool:
        if reader.is_finished() or reader.request_id in self._scheduler.failed_recving_kv_req_ids:
            return False
        return load.tokens is None or (load.tokens > 0 and reader.status.name == LOADING)

    def _hold_back(self, reader: Request, load: SharedLoad) -> None:
        """Keeps the reader from running, by hiding its finished load from the scheduler until `_let_go`."""
        if reader.request_id in (landed := self._scheduler.finished_recving_kv_req_ids):
            landed.remove(reader.request_id)
            load.landed_at = time.monotonic()

    def _let_go(self, reader: Request) -> None:
        load = self._watched.pop(reader)
        del self._loads[reader]
        self._failed += load.allocated + load.copying
        self._ended += load.allocated
        load.is_over, load.queued, load.allocated, load.copying = True, {}, [], []
        if load.landed_at is not None and not reader.is_finished():
            self._scheduler.finished_recving_kv_req_ids.add(reader.request_id)
        if load.is_reader_aborted:
            self._scheduler.finish_requests(reader.request_id, type(reader.status)["FINISHED_ABORTED"])

    def _settle(self) -> None:
        for reader, load in list(self._watched.items()):
            if reader not in self._watched:
                continue
            self._ended += [each for each in load.allocated if each.is_finished()]
            load.allocated = _unfinished(load.allocated)
            is_sound = self._is_sound(reader, load)
            if is_sound:
                self._hold_back(reader, load)
            if is_sound and load.landed_at is not None and load.allocated:
                self._send({each: self._pairs(reader, each) for each in load.allocated})
                load.copying, load.allocated = load.copying + load.allocated, []
            expects_more = load.missing and not (load.is_reader_aborted or load.is_overdue())
            if not (is_sound and (expects_more or load.others())):
                self._let_go(reader)

    def _own_blocks(self, request: Request) -> list[list[tuple[int, int]]]:
        """For each cache group, the place and the id of each block that is no prefix hit."""
        groups = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        return [
            [(at, each.block_id) for at, each in enumerate(group) if not (each.is_null or each.block_hash)]
            for group in groups
        ]

    def _pairs(self, reader: Request, request: Request) -> Pairs:
        groups = self._scheduler.kv_cache_manager.get_blocks(reader.request_id).blocks
        return [
            [(group[at].block_id, block) for at, block in own if at < len(group) and not group[at].is_null]
            for group, own in zip(groups, self._own_blocks(request), strict=True)
        ]

    def _send(self, copies: dict[Request, Pairs]) -> None:
        """Puts the copies into the metadata of the next step."""

        def tell_workers(inner: Inner[object]) -> object:
            with for_one_step:
                metadata = inner()
            unsent, self._unsent = self._unsent, {}
            setattr(metadata, added_fields.COPIES, {each.request_id: unsent[each] for each in unsent})
            self._sent = list(unsent)
            return metadata

        if not self._unsent:
            for_one_step = wrap(self._connector, "build_connector_meta", tell_workers)
        self._unsent |= copies

    def _note_step(self, batch: SchedulerOutput) -> None:
        if self._sent:
            self._in_flight.append((batch, self._sent))
            self._sent = []

    def _add_reports(self, batch: SchedulerOutput, output: Any) -> Any:
        from vllm.v1.outputs import KVConnectorOutput

        if self._in_flight and self._in_flight[0][0] is batch:
            copied = set(self._in_flight.pop(0)[1])
            self._ended += copied
            for request in copied:
                COPIED.record("request %r", request.request_id)
            for load in self._watched.values():
                load.copying = [each for each in load.copying if each not in copied]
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

    def _end_step(self, batch: SchedulerOutput, output: object, results: object) -> None:
        self._settle()
        self._make_room(batch)
        if not (self._watched or self._unsent or self._in_flight or self._ended):
            self._places.after_pass.remove(self._note_step)
            self._places.before_output.remove(self._add_reports)
            self._places.after_output.remove(self._end_step)
            self._failed = []

    def _make_room(self, batch: SchedulerOutput) -> None:
        """Lets the held readers run, once the engine has been idle so long that no block will be freed."""
        scheduler = self._scheduler
        is_busy = batch.total_num_scheduled_tokens or scheduler.running or self._unsent or self._in_flight
        is_idle = not is_busy and scheduler.pause_state.name != "PAUSED_ALL"
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        if self._idle_steps <= 2 * self._depth:
            return
        held = {reader: load for reader, load in self._watched.items() if load.landed_at is not None}
        # Any other status is a wait for something else, such as a grammar.
        queued = [each for each in held if any(one.status.name == "WAITING" for one in held[each].queued)]
        overdue = [each for each in queued if held[each].is_overdue()]
        if overdue or (queued and self._lacks_room(held)):
            self._idle_steps = 0
            self._let_go((overdue or queued)[0])

    def _lacks_room(self, held: Collection[Request]) -> bool:
        """Whether the scheduler is idle for lack of blocks, and not for a lookup or a load under way."""
        scheduler, requests = self._scheduler, self._scheduler.requests.values()
        landed = {each.request_id for each in held} | scheduler.finished_recving_kv_req_ids
        if any(each.status.name == LOADING and each.request_id not in landed for each in requests):
            return False
        waiting = (each for each in requests if each.status.name in ("WAITING", "PREEMPTED"))
        needs = (
            releases.blocks_needed(scheduler, one, one.num_computed_tokens, one.num_tokens) for one in waiting
        )
        free = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        # Schedulers keep margins of their own. Where this misses one, the reader waits until it is overdue.
        return any(2 * (blocks + len(held)) > free for blocks in needs)

    def finish_requests(self, inner: Inner[object], request_ids: Any, finished_status: Enum) -> object:
        """Puts off the abort of a reader whose KV others need. `request_ids` is None for all requests."""
        if not self._loads:
            return inner(request_ids, finished_status)
        requests, names = (
            self._scheduler.requests,
            [request_ids] if isinstance(request_ids, str) else request_ids,
        )
        ending = dict.fromkeys(requests if names is None else names)
        readers = [requests[name] for name in ending if requests.get(name) in self._loads]
        for reader in readers:
            load = self._loads[reader]
            is_needed = any(each.request_id not in ending for each in load.others())
            if is_needed and finished_status.name == "FINISHED_ABORTED":
                load.is_reader_aborted = True
                del ending[reader.request_id]
            elif load.landed_at is not None:
                # Or the scheduler would keep its blocks for a report that has already come.
                self._scheduler.finished_recving_kv_req_ids.add(reader.request_id)
        result = inner(None if names is None else list(ending), finished_status)
        for reader in readers:
            self.watch(reader)
        self._settle()
        return result


def _unfinished(requests: Iterable[Request]) -> list[Request]:
    return [each for each in requests if not each.is_finished()]


SEAMS = (
    *("finished_recving_kv_req_ids", "failed_recving_kv_req_ids", "kv_cache_manager", "kv_cache_config"),
    *("pause_state", "requests", "running", "vllm_config", "connector"),
    f"{addresses.CONNECTOR}.build_connector_meta(scheduler_output)",
    f"{addresses.MANAGER}.get_blocks(request_id)",
    *releases.BLOCK_COUNT_SEAMS,
    f"{addresses.OUTPUT}:SchedulerOutput.total_num_scheduled_tokens",
    *members(addresses.STATUS, LOADING, "WAITING", "PREEMPTED", "FINISHED_ABORTED"),
    *members(addresses.BLOCK, "block_id", "block_hash", "is_null"),
    *members(addresses.REPORT, "finished_recving", "invalid_block_ids"),
    "vllm.config.parallel:ParallelConfig.pipeline_parallel_size",
    "vllm.v1.core.sched.interface:PauseState.PAUSED_ALL",
)
