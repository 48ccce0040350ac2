"""Symptom: the engine dies on `assert req_id in self.requests`, or frees blocks under a transfer.

Cause: the scheduler frees a finished request on the first report that names it, and asserts that no
other comes. But a request that is aborted during its load can be saved as well, and connectors
report transfers that the scheduler never waited for, such as Mooncake's empty clean-up pull.

Rule: a finished request's blocks are freed once, when the last of its transfers has ended. `Holds`
judges each report, and the scheduler sees only those that it should act on. The connector sees all.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from kv_patches.runtime import VLLM, Intervention, Patch, logger, wrap
from kv_patches.scheduler import releases, stores
from kv_patches.scheduler.attach import Rule, enables
from kv_patches.scheduler.holds import Hold, Holds, Report
from kv_patches.scheduler.protocols import (
    KVConnectorOutput,
    ModelRunnerOutput,
    Request,
    SaveAnswer,
    Scheduler,
)

LATE_REPORTS = Intervention("late_reports", "Hold reports that no request was waiting for")
HELD_FREES = Intervention("held_frees", "Frees that waited for another transfer of the same request")

Result = TypeVar("Result")


class BlockOwnership:
    SEAMS = (
        "Scheduler.update_from_output(scheduler_output, model_runner_output)",
        "Scheduler.schedule(...)",
        "Scheduler._free_request(request, delay_free_blocks)",
        "Scheduler._connector_finished(request)",
        "Scheduler._free_blocks(request)",
        "Scheduler._update_from_kv_xfer_finished(kv_connector_output)",
        "Scheduler.finished_recving_kv_req_ids",
        "Scheduler.requests",
        *releases.CHILDREN_SEAMS,
        f"{releases.MANAGER}.remove_skipped_blocks(...)",
        f"{releases.CONNECTOR}.update_connector_output(connector_output)",
        "vllm.v1.outputs:KVConnectorOutput.finished_recving",
        "vllm.v1.outputs:KVConnectorOutput.finished_sending",
        f"{releases.STATUS}.WAITING_FOR_REMOTE_KVS",
    )

    def __init__(self, scheduler: Scheduler) -> None:
        self.holds = Holds()
        self._scheduler = scheduler
        self._loaders: dict[str, object] = {}
        """For each request that finished during its load, the connector that loads it."""

    def finish(
        self, finish: Callable[[Request, bool], Result], request: Request, delay_free_blocks: bool = False
    ) -> Result:
        request_id = request.request_id
        if delay_free_blocks:
            self.holds.add(request_id, Hold.LOAD)
            self._loaders[request_id] = releases.loader_of(self._scheduler.connector, request_id)
        result = finish(request, delay_free_blocks)
        if request_id in self.holds.by_request and request_id in releases.awaited_extractions(
            self._scheduler
        ):
            self.holds.add(request_id, Hold.EXTRACTION)
        return result

    def ask_connector(self, ask: Callable[[Request], SaveAnswer], request: Request) -> SaveAnswer:
        if request.request_id in self.holds.by_request:
            # 0.18 would move a window to the end of the prompt, and free blocks that are being loaded.
            with wrap(self._scheduler.kv_cache_manager, "remove_skipped_blocks", lambda remove: None):
                answer = ask(request)
        else:
            answer = ask(request)
        if answer[0]:
            self.holds.add(request.request_id, Hold.SAVE)
        return answer

    def free(self, free: Callable[[Request], None], request: Request) -> None:
        self.holds.forget(request.request_id)
        self._loaders.pop(request.request_id, None)
        return free(request)

    def take_reports(
        self, take: Callable[[KVConnectorOutput], None], kv_connector_output: KVConnectorOutput
    ) -> None:
        output = kv_connector_output
        loaded, saved = output.finished_recving, output.finished_sending
        if not (loaded or saved or self.holds.by_request):
            return take(output)
        # Reports are judged after the connector has seen them, since it may add its own.
        try:
            with wrap(self._scheduler.connector, "update_connector_output", self._judge):
                return take(output)
        finally:
            output.finished_recving, output.finished_sending = loaded, saved

    def _judge(
        self, update: Callable[[KVConnectorOutput], None], connector_output: KVConnectorOutput
    ) -> None:
        output = connector_output
        update(output)
        loaded, saved = (
            dict.fromkeys(output.finished_recving or ()),
            dict.fromkeys(output.finished_sending or ()),
        )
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
        if (
            request_id in releases.awaited_extractions(self._scheduler)
            and request_id not in self.holds.by_request
        ):
            return self._is_late(request_id, transfer)
        report = self.holds.end(request_id, transfer)
        if report is Report.LATE:
            return self._is_late(request_id, transfer)
        if report is Report.NOT_LAST:
            HELD_FREES.record("request %r keeps its blocks after its %s", request_id, transfer.name.lower())
            other = Hold.SAVE if transfer is Hold.LOAD else Hold.LOAD
            if other in self.holds.by_request[request_id]:
                seconds = stores.patience(self._loaders.pop(request_id), other)
                self.holds.deadlines[request_id] = (time.monotonic() + seconds, other)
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
        LATE_REPORTS.record(
            "ignored a %s report that request %r did not wait for", transfer.name.lower(), request_id
        )
        return False

    def end_extractions(self, output: ModelRunnerOutput) -> None:
        """vllm-omni frees a finished request when its own copy of the KV ends. That is one more hold."""
        for request_id in releases.finished_extractions(output):
            if request_id not in self.holds.by_request:
                continue
            report = self.holds.end(request_id, Hold.EXTRACTION)
            if report is Report.LAST:
                self.holds.forget(request_id)
                self._loaders.pop(request_id, None)
            elif report is Report.NOT_LAST:
                HELD_FREES.record("request %r keeps its blocks after its extraction", request_id)
                releases.stop_awaiting_extraction(self._scheduler, request_id)

    def needs_a_step(self, has_finished_requests: Callable[[], bool]) -> bool:
        """Reports come back only with a step, so an engine with nothing else to do steps for them.

        A paused one does not: a pause, and so a sleep, waits until the engine has no work.
        """
        if has_finished_requests():
            return True
        return bool(self.holds.by_request) and self._scheduler.pause_state.name == "UNPAUSED"

    def rest_while_polling(self) -> None:
        """After an empty step. The engine yields to the connector's threads only for unfinished requests.

        This is not a wrapper on the engine's loop, since Ray's actors run a copy of that without wrappers.
        """
        if not self._scheduler.has_unfinished_requests():
            time.sleep(0.001)


PATCH = Patch(
    name="worker.block-ownership",
    symptom="An abort during a transfer, or a late report, kills the engine or frees blocks that are in use",
    upstream=tuple(
        f"https://github.com/vllm-project/vllm/issues/{number}" for number in (46240, 43226, 49089, 50565)
    ),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(
        enables(Rule.BLOCK_OWNERSHIP, seams=BlockOwnership.SEAMS),
        stores.ASCEND_STORE_HOOK,
        *releases.ABORTED_LOAD_HOOKS,
        *releases.EXTRACTION_HOOKS,
        replace(
            enables(
                Rule.POLLING,
                seams=(
                    "Scheduler.has_finished_requests()",
                    "Scheduler.pause_state",
                    "Scheduler.has_unfinished_requests()",
                    "vllm.v1.core.sched.interface:PauseState.UNPAUSED",
                ),
            ),
            when=releases.SLEEPS_ON_HOLDS,
        ),
    ),
    messages=(
        "assert req_id in self.requests",
        "assert RequestStatus.is_finished(req.status)",
        "assert request.is_finished()",
    ),
)
