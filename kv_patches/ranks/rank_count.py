"""Counts a transfer's completion by rank.

Symptom: blocks are freed, or a request is resumed, while a rank is still transferring.

Cause: `KVOutputAggregator` counts reports, so a rank that reports twice stands in for one that has
not reported. A report that comes after the transfer's end opens a count that nothing closes. The
merged report is also written into the empty output that the whole process shares.

Rule: a rank counts once for a transfer. A count lasts only while the scheduler awaits that
transfer. The shared empty output is never modified.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import ClassVar, Protocol

from kv_patches.ranks.runners import RankOutput, RankReport
from kv_patches.ranks.tally import Tally
from kv_patches.runtime import VLLM, Hook, Intervention, Patch, activity, defines, own_class, state_of, wrap

REPEATS = Intervention("repeated_rank_reports", "Reports of a transfer that the rank had already reported")
UTILS = "vllm.distributed.kv_transfer.kv_connector.utils"


class Aggregator(Protocol):
    _expected_finished_count: int
    _send_remaining_count: dict[str, int]
    _recv_remaining_count: dict[str, int]
    _failed_recving_pending: set[str]
    """From 0.30: failures by request, which wait here for their load to finish."""


class NamedStatus(Protocol):
    name: str


class ReportedRequest(Protocol):
    status: NamedStatus

    def is_finished(self) -> bool: ...


class ReportedScheduler(Protocol):
    connector: object | None
    requests: dict[str, ReportedRequest]
    finished_recving_kv_req_ids: set[str]


def loads_without_request(scheduler: object) -> set[str]:
    """For `state_of`: the ids of loads whose end a patch awaits, although their request has gone on."""
    return set()


def _awaits_load(scheduler: ReportedScheduler, request_id: str) -> bool:
    if request_id in state_of(scheduler, loads_without_request):
        return True
    request = scheduler.requests.get(request_id)
    if request is None:
        return False
    if request.status.name == "WAITING_FOR_REMOTE_KVS":
        return request_id not in scheduler.finished_recving_kv_req_ids
    # A request that is aborted during its load keeps its blocks until the load ends.
    return request.is_finished()


class RankCounts:
    """The ranks behind one aggregator's counts."""

    latest: ClassVar[tuple[RankReport | None, "RankCounts | None"]] = (None, None)
    """The last merged report and its source. A scheduler knows its aggregator by that report alone."""
    keeps_failures: ClassVar[bool] = False
    is_on: ClassVar[bool] = False

    def __init__(self, aggregator: Aggregator) -> None:
        self._aggregator = aggregator
        self._sends, self._loads = Tally(), Tally()

    def without_repeats(self, rank: int, output: RankOutput, report: RankReport) -> RankOutput:
        sends = self._sends.hear(rank, report.finished_sending or ())
        loads = self._loads.hear(rank, report.finished_recving or ())
        if not sends and not loads:
            return output
        for request_id in (*sends, *loads):
            REPEATS.record("rank %d reported request %r again", rank, request_id)
        output = copy.copy(output)
        output.kv_connector_output = report = copy.copy(report)
        report.finished_sending = set(report.finished_sending or ()) - sends
        report.finished_recving = set(report.finished_recving or ()) - loads
        return output

    def close(self, sends: Iterable[str], loads: Iterable[str]) -> None:
        for request_id in sends:
            self._sends.forget(request_id)
            self._aggregator._send_remaining_count.pop(request_id, None)
        for request_id in loads:
            self._loads.forget(request_id)
            self._aggregator._recv_remaining_count.pop(request_id, None)

    def close_unawaited(self, scheduler: ReportedScheduler) -> None:
        sends, loads = self._aggregator._send_remaining_count, self._aggregator._recv_remaining_count
        if sends or loads:
            self.close(
                [request_id for request_id in sends if request_id not in scheduler.requests],
                [request_id for request_id in loads if not _awaits_load(scheduler, request_id)],
            )
        if self.keeps_failures and (failures := self._aggregator._failed_recving_pending):
            failures -= {request_id for request_id in failures if not _awaits_load(scheduler, request_id)}


def ranks_heard(request_id: str, is_load: bool) -> set[int] | None:
    """The ranks that have reported an unfinished transfer, or None if this patch is left out."""
    _, counts = RankCounts.latest
    if counts:
        return (counts._loads if is_load else counts._sends).heard(request_id)
    return set() if RankCounts.is_on else None


def _patch_aggregator(module: ModuleType) -> None:
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT as EMPTY

    RankCounts.is_on = True

    def aggregate(
        inner: Callable[[list[RankOutput | None], int], RankOutput | None],
        aggregator: Aggregator,
        outputs: list[RankOutput | None],
        output_rank: int = 0,
    ) -> RankOutput | None:
        # The step goes on in `sample_tokens`, where vllm-ascend's stages give the same reports again.
        if not outputs[output_rank]:
            return inner(outputs, output_rank)
        counts = state_of(aggregator, RankCounts)

        # A connector that expects more reports than there are ranks means each report to count.
        once_each = len(outputs) >= aggregator._expected_finished_count
        outputs = list(outputs)
        for rank, output in enumerate(outputs):
            if output is None:
                outputs[rank] = EMPTY
            elif (
                once_each
                and (report := output.kv_connector_output)
                and (report.finished_sending or report.finished_recving)
            ):
                outputs[rank] = counts.without_repeats(rank, output, report)
        if outputs[output_rank] is EMPTY:
            outputs[output_rank] = copy.copy(EMPTY)

        merged = inner(outputs, output_rank)
        if merged and (report := merged.kv_connector_output):
            if report.finished_sending or report.finished_recving:
                counts.close(report.finished_sending or (), report.finished_recving or ())
            RankCounts.latest = (report, counts)
        return merged

    wrap(own_class(module, "KVOutputAggregator"), "aggregate", aggregate)


def _close_failures_too(module: ModuleType) -> None:
    RankCounts.keeps_failures = True


def _after_report(
    scheduler: ReportedScheduler, inner: Callable[[RankReport], None], kv_connector_output: RankReport
) -> None:
    inner(kv_connector_output)
    report, counts = RankCounts.latest
    if counts and report is kv_connector_output:
        counts.close_unawaited(scheduler)


def _patch_scheduler(module: ModuleType) -> None:
    def build(
        init: Callable[..., None], scheduler: ReportedScheduler, *args: object, **kwargs: object
    ) -> None:
        init(*args, **kwargs)
        if scheduler.connector is not None:
            wrap(scheduler, "_update_from_kv_xfer_finished", functools.partial(_after_report, scheduler))

    wrap(own_class(module, "Scheduler"), "__init__", build)


PATCH = Patch(
    name="worker.rank-count",
    symptom="A transfer counts as finished while a rank is still at it, because another rank reported twice",
    upstream=("https://github.com/vllm-project/vllm/pull/21473",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(
        Hook(
            UTILS,
            _patch_aggregator,
            seams=(
                "KVOutputAggregator.aggregate(outputs, output_rank)",
                "KVOutputAggregator._expected_finished_count",
                "KVOutputAggregator._send_remaining_count",
                "KVOutputAggregator._recv_remaining_count",
                "vllm.v1.outputs:EMPTY_MODEL_RUNNER_OUTPUT",
                "vllm.v1.outputs:KVConnectorOutput.finished_sending",
                "vllm.v1.outputs:KVConnectorOutput.finished_recving",
            ),
        ),
        Hook(
            UTILS,
            _close_failures_too,
            seams=("KVOutputAggregator._failed_recving_pending",),
            when=defines("vllm.v1.outputs:KVConnectorOutput.failed_recving"),
        ),
        Hook(
            "vllm.v1.core.sched.scheduler",
            _patch_scheduler,
            seams=(
                "Scheduler.__init__(...)",
                "Scheduler._update_from_kv_xfer_finished(kv_connector_output)",
                "Scheduler.connector",
                "Scheduler.requests",
                "Scheduler.finished_recving_kv_req_ids",
                "vllm.v1.request:Request.is_finished()",
                "vllm.v1.request:RequestStatus.WAITING_FOR_REMOTE_KVS",
            ),
        ),
    ),
    active_if=activity.has_ranks,
)
