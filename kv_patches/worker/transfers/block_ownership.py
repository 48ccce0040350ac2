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
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.runtime import VLLM, Hook, Intervention, Patch, mentions, own_class
from kv_patches.scheduler.attach import SCHEDULER, attach, on_every_scheduler, wrap
from kv_patches.worker.transfers.holds import Holds, Report, Transfer
from kv_patches.worker.transfers.releases import MANAGER
from kv_patches.worker.transfers.shadow import Shadow

LATE_REPORTS = Intervention("late_reports", "Transfer reports that no request was waiting for")
HELD_FREES = Intervention("held_frees", "Frees that waited for another transfer of the same request")


class Ownership:
    SEAMS = (
        "Scheduler._free_request(request, delay_free_blocks)",
        "Scheduler._connector_finished(request)",
        "Scheduler._free_blocks(request)",
        "Scheduler._update_from_kv_xfer_finished(kv_connector_output)",
        "Scheduler.finished_recving_kv_req_ids",
        "Scheduler.requests",
        f"{MANAGER}.remove_skipped_blocks(...)",
        "vllm.distributed.kv_transfer.kv_connector.v1.base:"
        "KVConnectorBase_V1.update_connector_output(connector_output)",
        "vllm.v1.outputs:KVConnectorOutput.finished_recving",
        "vllm.v1.outputs:KVConnectorOutput.finished_sending",
        "vllm.v1.request:RequestStatus.WAITING_FOR_REMOTE_KVS",
    )

    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.request import RequestStatus

        self.holds = Holds()
        self._scheduler = scheduler
        self._loading = RequestStatus.WAITING_FOR_REMOTE_KVS
        if scheduler.connector is not None:
            wrap(scheduler, "_free_request", self._finish)
            wrap(scheduler, "_connector_finished", self._ask_connector)
            wrap(scheduler, "_free_blocks", self._free)
            wrap(scheduler, "_update_from_kv_xfer_finished", self._take_reports)

    def _finish(
        self, finish: Any, request: Any, delay_free_blocks: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        request_id = request.request_id
        if delay_free_blocks:
            self.holds.add(request_id, Transfer.LOAD)
        result = finish(request, delay_free_blocks, *args, **kwargs)
        if request_id in self.holds.by_request and request_id in Extractions.awaited(self._scheduler):
            self.holds.add(request_id, Transfer.EXTRACTION)
            attach(self._scheduler, Extractions)
        return result

    def _ask_connector(self, ask: Any, request: Any) -> Any:
        if request.request_id in self.holds.by_request:
            # 0.18 would move a window to the end of the prompt, and free blocks that are being loaded.
            with Shadow(
                self._scheduler.kv_cache_manager, "remove_skipped_blocks", lambda *args, **kwargs: None
            ):
                answer = ask(request)
        else:
            answer = ask(request)
        if answer[0]:
            self.holds.add(request.request_id, Transfer.SAVE)
        return answer

    def _free(self, free: Any, request: Any) -> Any:
        self.holds.forget(request.request_id)
        return free(request)

    def _take_reports(self, take: Any, kv_connector_output: Any) -> Any:
        output = kv_connector_output
        loaded, saved = output.finished_recving, output.finished_sending
        if not (loaded or saved or self.holds.by_request):
            return take(output)
        # Reports are judged after the connector has seen them, since it may add its own.
        try:
            with Shadow(self._scheduler.connector, "update_connector_output", self._judge):
                return take(output)
        finally:
            output.finished_recving, output.finished_sending = loaded, saved

    def _judge(self, update_connector: Any, output: Any) -> None:
        update_connector(output)
        loaded = [name for name in dict.fromkeys(output.finished_recving or ()) if self._acts_on_load(name)]
        saved = [
            name for name in dict.fromkeys(output.finished_sending or ()) if self._frees(name, Transfer.SAVE)
        ]
        output.finished_recving, output.finished_sending = loaded, saved

    def _acts_on_load(self, request_id: str) -> bool:
        request = self._scheduler.requests.get(request_id)
        if request is not None and request.status == self._loading:
            if request_id not in self._scheduler.finished_recving_kv_req_ids:
                return True
            return self._is_late(request_id, Transfer.LOAD)
        # 0.35 counts aborted loads against its limit of loads, until it sees their report.
        vars(self._scheduler).get("_aborted_kv_loads", set()).discard(request_id)
        return self._frees(request_id, Transfer.LOAD)

    def _frees(self, request_id: str, transfer: Transfer) -> bool:
        request = self._scheduler.requests.get(request_id)
        if request is None or not request.is_finished():
            self.holds.forget(request_id)
            return self._is_late(request_id, transfer)
        if request_id in Extractions.awaited(self._scheduler) and request_id not in self.holds.by_request:
            return self._is_late(request_id, transfer)
        report = self.holds.end(request_id, transfer)
        if report is Report.LATE:
            return self._is_late(request_id, transfer)
        if report is Report.NOT_LAST:
            HELD_FREES.record("request %r keeps its blocks after its %s", request_id, transfer.name.lower())
        return report is Report.LAST

    def _is_late(self, request_id: str, transfer: Transfer) -> bool:
        LATE_REPORTS.record(
            "ignored a %s report that request %r did not wait for", transfer.name.lower(), request_id
        )
        return False


class Extractions:
    """vllm-omni frees a finished request when its own copy of the KV ends. That is one more hold."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._holds = attach(scheduler, Ownership).holds
        wrap(scheduler, "update_from_output", self._update)

    @staticmethod
    def awaited(scheduler: Any) -> Any:
        return vars(scheduler).get("waiting_for_transfer_free", ())

    def _update(
        self, update: Any, scheduler_output: Any, model_runner_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        scheduler = self._scheduler
        for request_id in getattr(model_runner_output, "kv_extracted_req_ids", None) or ():
            if request_id not in self._holds.by_request:
                continue
            report = self._holds.end(request_id, Transfer.EXTRACTION)
            if report is Report.LAST:
                self._holds.forget(request_id)
            elif report is Report.NOT_LAST:
                HELD_FREES.record("request %r keeps its blocks after its extraction", request_id)
                scheduler.waiting_for_transfer_free.discard(request_id)
                scheduler.transfer_triggered_requests.discard(request_id)
        return update(scheduler_output, model_runner_output, *args, **kwargs)


class Polling:
    """Reports come back only with a step, so an engine with nothing else to do steps for them."""

    def __init__(self, scheduler: Any) -> None:
        held = attach(scheduler, Ownership).holds.by_request
        if scheduler.connector is not None:
            wrap(scheduler, "has_finished_requests", lambda has_finished: has_finished() or bool(held))


def _rest_while_polling(module: ModuleType) -> None:
    def step(wrapped: Callable[..., bool], core: Any, args: Any, kwargs: Any) -> bool:
        executed = wrapped(*args, **kwargs)
        # The engine yields to the connector's threads like this only while requests are unfinished.
        if not executed and not core.scheduler.has_unfinished_requests() and core.scheduler.has_requests():
            time.sleep(0.001)
        return executed

    wrapt.wrap_function_wrapper(own_class(module, "EngineCoreProc"), "_process_engine_step", step)


_SLEEPS_ON_HOLDS = ~mentions(f"{SCHEDULER}.has_finished_requests", "connector")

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
        on_every_scheduler(Ownership, *Ownership.SEAMS),
        replace(on_every_scheduler(Polling, "Scheduler.has_finished_requests()"), when=_SLEEPS_ON_HOLDS),
        Hook(
            "vllm.v1.engine.core",
            _rest_while_polling,
            ("EngineCoreProc._process_engine_step()", "EngineCoreProc.scheduler"),
            when=_SLEEPS_ON_HOLDS,
        ),
    ),
    messages=(
        "assert req_id in self.requests",
        "assert RequestStatus.is_finished(req.status)",
        "assert request.is_finished()",
    ),
)
