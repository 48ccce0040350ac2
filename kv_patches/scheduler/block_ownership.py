"""Symptom: the engine dies on `assert req_id in self.requests`, or frees blocks under a transfer.

Cause: the scheduler frees a finished request on the first report that names it, and asserts that no
other comes. But a request that is aborted during its load can be saved as well, and connectors
report transfers that the scheduler never waited for, such as an empty pull that only releases a hand-off.

Rule: a finished request's blocks are freed once, when the last of its transfers has ended. `Holds`
judges each report, and the scheduler sees only those that it should act on. The connector sees all.
"""

import math
import time
from collections import deque
from contextlib import ExitStack
from enum import Enum, auto

from kv_patches.engine import traits
from kv_patches.engine.addresses import BLOCK, CONNECTOR, MANAGER, REPORT, REQUEST, STATUS, links
from kv_patches.engine.children import CHILDREN_SEAMS, loader_of
from kv_patches.engine.protocols import (
    KVConnectorOutput,
    ModelRunnerOutput,
    Request,
    Result,
    SaveAnswer,
    Scheduler,
)
from kv_patches.runtime import VLLM, Inner, Intervention, Message, logger, members, wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.rules import rule

LATE_REPORTS = Intervention("late_reports", "Transfer reports that no request was waiting for")
HELD_FREES = Intervention("held_frees", "Frees that waited for another transfer of the same request")


POLLING = "polling"
"""The part of the rule that only older releases need."""
POLLING_SEAMS = ("pause_state", "vllm.v1.core.sched.interface:PauseState.UNPAUSED")

PATIENCE_SECONDS = 60


class Hold(Enum):
    LOAD = auto()
    SAVE = auto()
    EXTRACTION = auto()
    """vllm-omni's copy of the KV for the next stage."""


class Report(Enum):
    LAST = auto()
    NOT_LAST = auto()
    LATE = auto()


class Holds:
    """Who still uses the blocks of a finished request.

    1. A finished request is held by its load, if that was under way, and by its save, if a connector
       asked for one.
    2. A report ends its own hold and no other.
    3. The report that ends the last hold frees the blocks.
    4. Any other report about the request is late, and changes nothing.
    5. Stock frees at the first report, so some connectors send only one for a request that is aborted
       during its load. After that one, the other is awaited for as long as `Patience` says.

    The save of a request that has not finished is held on the workers, by `ranks/save_holds.py`.
    Steps in flight are not holds. The free itself waits for them, as it does after a preemption.
    """

    def __init__(self) -> None:
        self.by_request: dict[str, set[Hold]] = {}
        self.deadlines: dict[str, tuple[float, Hold]] = {}
        self.loaders: dict[str, object] = {}
        """For each request that finished during its load, the connector that loads it."""
        self.saved_by_sibling: set[str] = set()
        """Those of them that only another child of a `MultiConnector` has asked to save."""

    def add(self, request_id: str, transfer: Hold) -> None:
        self.by_request.setdefault(request_id, set()).add(transfer)

    def end(self, request_id: str, transfer: Hold) -> Report:
        # With no hold, the engine keeps the request for a reason of its own, and any report ends that.
        held = self.by_request.setdefault(request_id, {transfer})
        if transfer not in held:
            return Report.LATE
        held.remove(transfer)
        if transfer is not Hold.EXTRACTION:
            self.deadlines.pop(request_id, None)
        return Report.NOT_LAST if held else Report.LAST

    def overdue(self, now: float) -> list[tuple[str, Hold]]:
        return [(name, transfer) for name, (deadline, transfer) in self.deadlines.items() if deadline <= now]

    def forget(self, request_id: str) -> None:
        self.by_request.pop(request_id, None)
        self.loaders.pop(request_id, None)
        self.saved_by_sibling.discard(request_id)
        self.deadlines.pop(request_id, None)


class Patience:
    """How long to wait for the second report about a request that was aborted during its load.

    `engine/traits.py` says which connectors report both. Stock dies of a second report, so any other
    connector is taken to send one, until it has been seen to send two.
    """

    def __init__(self) -> None:
        self._not_awaited: deque[tuple[str, Hold]] = deque(maxlen=1024)
        self._has_seen_two = False

    def seconds(self, holds: Holds, request_id: str, awaited: Hold) -> float:
        loader = holds.loaders.pop(request_id)
        if traits.may_give_up_loads(loader):
            return PATIENCE_SECONDS if awaited is Hold.LOAD else 0
        if traits.reports_every_load(loader) or self._has_seen_two or request_id in holds.saved_by_sibling:
            return math.inf if awaited is Hold.LOAD else PATIENCE_SECONDS
        self._not_awaited.append((request_id, awaited))
        return 0

    def note_late_report(self, request_id: str, transfer: Hold) -> None:
        if not self._has_seen_two and (request_id, transfer) in self._not_awaited:
            self._has_seen_two = True
            logger.warning(
                "kv-patches: the connector reported both the load and the save of aborted request %r, whose "
                "blocks were freed at the first report. From now on both reports are awaited.",
                request_id,
            )


class BlockOwnership:
    SEAMS = (
        "finished_recving_kv_req_ids",
        *CHILDREN_SEAMS,
        f"{MANAGER}.remove_skipped_blocks(...)",
        f"{CONNECTOR}.update_connector_output(connector_output)",
        *members(REPORT, "finished_recving", "finished_sending"),
        f"{STATUS}.WAITING_FOR_REMOTE_KVS",
        *releases.WAITING_SEAMS,
        f"{MANAGER}.get_blocks(request_id)",
        f"{REQUEST}.kv_transfer_params",
        f"{BLOCK}.is_null",
        "has_unfinished_requests()",
        "vllm.config.parallel:ParallelConfig.world_size",
        f"{CONNECTOR}.request_finished(...)",
    )

    def __init__(self, scheduler: Scheduler) -> None:
        self.holds = Holds()
        self._scheduler = scheduler
        self._patience = Patience()

    def finish(self, finish: Inner[Result], request: Request, delay_free_blocks: bool = False) -> Result:
        request_id = request.request_id
        if delay_free_blocks:
            self.holds.add(request_id, Hold.LOAD)
            self.holds.loaders[request_id] = loader_of(self._scheduler.connector, request_id)
        result = finish(request, delay_free_blocks)
        if request_id in self.holds.by_request and releases.awaits_extraction(self._scheduler, request_id):
            self.holds.add(request_id, Hold.EXTRACTION)
        return result

    def ask_connector(self, ask: Inner[SaveAnswer], request: Request) -> SaveAnswer:
        is_loading = request.request_id in self.holds.loaders
        answer = self._ask_during_load(ask, request) if is_loading else ask(request)
        if answer[0]:
            self.holds.add(request.request_id, Hold.SAVE)
        return answer

    def _ask_during_load(self, ask: Inner[SaveAnswer], request: Request) -> SaveAnswer:
        loader, loader_saves = self.holds.loaders[request.request_id], []

        def listen(finish: Inner[SaveAnswer]) -> SaveAnswer:
            loader_saves.append((answer := finish())[0])
            return answer

        with ExitStack() as wrappers:
            # 0.18 would move a window to the end of the prompt, and free blocks that are being loaded.
            manager = self._scheduler.kv_cache_manager
            wrappers.enter_context(wrap(manager, "remove_skipped_blocks", lambda remove: None))
            for method in {"request_finished", "request_finished_all_groups"}.intersection(dir(loader)):
                wrappers.enter_context(wrap(loader, method, listen))
            answer = ask(request)
        if answer[0] and not any(loader_saves):
            self.holds.saved_by_sibling.add(request.request_id)
        return answer

    def free(self, free: Inner[None], request: Request) -> None:
        self.holds.forget(request.request_id)
        releases.end_aborted_load(self._scheduler, request.request_id)
        return free(request)

    def take_reports(self, take: Inner[None], kv_connector_output: KVConnectorOutput) -> None:
        output = kv_connector_output
        loaded, saved = output.finished_recving, output.finished_sending
        if not (loaded or saved or self.holds.by_request):
            return take(output)
        try:
            # Put on now, it is outermost, and so also sees the reports that other rules add.
            with wrap(self._scheduler.connector, "update_connector_output", self._judge):
                return take(output)
        finally:
            output.finished_recving, output.finished_sending = loaded, saved

    def _judge(self, update: Inner[None], connector_output: KVConnectorOutput) -> None:
        output = connector_output
        update(output)
        if not (output.finished_recving or output.finished_sending):
            return
        loaded = dict.fromkeys(output.finished_recving or ())
        saved = dict.fromkeys(output.finished_sending or ())
        output.finished_recving = [name for name in loaded if self._acts_on_load(name)]
        output.finished_sending = [name for name in saved if self._frees(name, Hold.SAVE)]

    def _acts_on_load(self, request_id: str) -> bool:
        request = self._scheduler.requests.get(request_id)
        if request is not None and request.status.name == "WAITING_FOR_REMOTE_KVS":
            if request_id not in self._scheduler.finished_recving_kv_req_ids:
                return True
            return self._is_late(request_id, Hold.LOAD)
        releases.end_aborted_load(self._scheduler, request_id)
        return self._frees(request_id, Hold.LOAD)

    def _frees(self, request_id: str, transfer: Hold) -> bool:
        request = self._scheduler.requests.get(request_id)
        if request is None or not request.is_finished():
            self.holds.forget(request_id)
            return self._is_late(request_id, transfer)
        is_held = request_id in self.holds.by_request
        if not is_held and releases.awaits_extraction(self._scheduler, request_id):
            return self._is_late(request_id, transfer)
        report = self.holds.end(request_id, transfer)
        if report is Report.LATE:
            return self._is_late(request_id, transfer)
        other = Hold.SAVE if transfer is Hold.LOAD else Hold.LOAD
        if other in self.holds.by_request[request_id]:
            if seconds := self._patience.seconds(self.holds, request_id, other):
                self.holds.deadlines[request_id] = (time.monotonic() + seconds, other)
            else:
                report = self.holds.end(request_id, other)
        if report is Report.NOT_LAST:
            HELD_FREES.record("request %r keeps its blocks after its %s", request_id, transfer.name.lower())
        return report is Report.LAST

    def end_overdue_holds(self) -> None:
        for request_id, transfer in self.holds.overdue(time.monotonic()):
            logger.warning(
                "kv-patches: no longer waiting for the %s report of aborted request %r",
                transfer.name.lower(),
                request_id,
            )
            releases.end_aborted_load(self._scheduler, request_id)
            if self._frees(request_id, transfer):
                self._scheduler._free_blocks(self._scheduler.requests[request_id])

    def _is_late(self, request_id: str, transfer: Hold) -> bool:
        self._patience.note_late_report(request_id, transfer)
        LATE_REPORTS.record(
            "ignored a %s report that request %r did not wait for", transfer.name.lower(), request_id
        )
        return False

    def end_extractions(self, output: ModelRunnerOutput) -> None:
        """Ends the hold of each request whose KV a vllm-omni stage has finished copying.

        vllm-omni frees a finished request when its own copy of the KV ends. That is one more hold.
        """
        for request_id in releases.finished_extractions(output):
            if request_id not in self.holds.by_request:
                continue
            report = self.holds.end(request_id, Hold.EXTRACTION)
            if report is Report.LAST:
                self.holds.forget(request_id)
            elif report is Report.NOT_LAST:
                HELD_FREES.record("request %r keeps its blocks after its extraction", request_id)
                releases.stop_awaiting_extraction(self._scheduler, request_id)

    def needs_a_step(self, has_finished_requests: Inner[bool]) -> bool:
        """Keeps the engine stepping while a transfer holds a finished request's blocks.

        Reports come back only with a step, so an engine with nothing else to do steps for them.

        A paused one does not: a pause, and so a sleep, waits until the engine has no work.
        """
        if has_finished_requests():
            return True
        return bool(self.holds.by_request) and self._scheduler.pause_state.name == "UNPAUSED"

    def rest_while_polling(self) -> None:
        """Sleeps after an empty step. Up to 0.21 the engine does so only while it has unfinished requests."""
        if not self._scheduler.has_unfinished_requests():
            time.sleep(0.001)


PATCH = rule(
    name="worker.block-ownership",
    symptom="An abort during a transfer, or a late report, kills the engine or frees blocks that are in use",
    upstream=links("issues", 46240, 43226, 49089, 50565),
    tested=VLLM.tested(">=0.18"),
    needs=("worker.observer",),
    messages=(
        "assert req_id in self.requests",
        "assert RequestStatus.is_finished(req.status)",
        Message("assert request.is_finished()", within="_update_from_kv_xfer_finished"),
    ),
    cause="A connector reported a transfer of a request that the scheduler had freed, or was not waiting for",
)
