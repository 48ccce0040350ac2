"""Counts a transfer's completion by rank.

Symptom: blocks are freed, or a request is resumed, while a rank is still transferring.

Cause: `KVOutputAggregator` counts reports, so a rank that reports twice stands in for one that has
not reported. A report that comes after the transfer's end opens a count that nothing closes. The
merged report is also written into the empty output that the whole process shares.

Rule: a rank counts once for a transfer. A count lasts only while the scheduler awaits that
transfer. The shared empty output is never modified.
"""

import copy
import sys
from collections.abc import Iterable
from typing import ClassVar, Protocol

from kv_patches.engine.addresses import REPORT, REQUEST, STATUS
from kv_patches.engine.protocols import Scheduler
from kv_patches.ranks import releases
from kv_patches.ranks.runners import RankOutput, RankReport
from kv_patches.runtime import VLLM, Inner, Intervention, Patch, activity, members, state_of

REPEATS = Intervention("repeated_rank_reports", "Reports of a transfer that the rank had already reported")
SEAMS = (
    *("_expected_finished_count", "_send_remaining_count", "_recv_remaining_count"),
    *members(REPORT, "finished_sending", "finished_recving"),
    f"{REQUEST}.is_finished()",
    f"{STATUS}.WAITING_FOR_REMOTE_KVS",
)


class Aggregator(Protocol):
    _expected_finished_count: int
    _send_remaining_count: dict[str, int]
    _recv_remaining_count: dict[str, int]
    _failed_recving_pending: set[str]
    """From 0.30: failures by request, which wait here for their load to finish."""


def loads_without_request(scheduler: object) -> set[str]:
    """For `state_of`: the ids of loads whose end a patch awaits, although their request has gone on."""
    return set()


def _awaits_load(scheduler: Scheduler, request_id: str) -> bool:
    if request_id in state_of(scheduler, loads_without_request):
        return True
    request = scheduler.requests.get(request_id)
    if request is None:
        return False
    if request.status.name == "WAITING_FOR_REMOTE_KVS":
        return request_id not in scheduler.finished_recving_kv_req_ids
    # A request that is aborted during its load keeps its blocks until the load ends.
    return request.is_finished()


def _hear(heard: dict[str, set[int]], rank: int, request_ids: Iterable[str] | None) -> set[str]:
    """Notes a rank's reports, and returns those that it has made before."""
    repeats = set()
    for request_id in request_ids or ():
        if rank in (ranks := heard.setdefault(request_id, set())):
            repeats.add(request_id)
        ranks.add(rank)
    return repeats


class RankCounts:
    """Remembers which ranks have reported each transfer to one aggregator."""

    latest: ClassVar[tuple[RankReport | None, "RankCounts | None"]] = (None, None)
    """The last merged report and its source. A scheduler knows its aggregator by that report alone."""
    is_on: ClassVar[bool] = False

    def __init__(self, aggregator: Aggregator) -> None:
        self._aggregator = aggregator
        self._sends: dict[str, set[int]] = {}
        self._loads: dict[str, set[int]] = {}
        """The ranks that have reported each transfer that is not yet finished."""

    def without_repeats(self, rank: int, output: RankOutput, report: RankReport) -> RankOutput:
        sends = _hear(self._sends, rank, report.finished_sending)
        loads = _hear(self._loads, rank, report.finished_recving)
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
            self._sends.pop(request_id, None)
            self._aggregator._send_remaining_count.pop(request_id, None)
        for request_id in loads:
            self._loads.pop(request_id, None)
            self._aggregator._recv_remaining_count.pop(request_id, None)

    def close_unawaited(self, scheduler: Scheduler) -> None:
        sends, loads = self._aggregator._send_remaining_count, self._aggregator._recv_remaining_count
        if sends or loads:
            self.close(
                [request_id for request_id in sends if request_id not in scheduler.requests],
                [request_id for request_id in loads if not _awaits_load(scheduler, request_id)],
            )
        if failures := releases.pending_failures(self._aggregator):
            failures -= {request_id for request_id in failures if not _awaits_load(scheduler, request_id)}


def ranks_heard(request_id: str, is_load: bool) -> set[int] | None:
    """The ranks that have reported an unfinished transfer, or None if this patch is left out."""
    _, counts = RankCounts.latest
    if counts:
        return (counts._loads if is_load else counts._sends).get(request_id, set())
    return set() if RankCounts.is_on else None


def turn_on(aggregator_class: type) -> None:
    RankCounts.is_on = True


def aggregate(
    inner: Inner[RankOutput | None],
    aggregator: Aggregator,
    outputs: list[RankOutput | None],
    output_rank: int = 0,
) -> RankOutput | None:
    empty = sys.modules["vllm.v1.outputs"].EMPTY_MODEL_RUNNER_OUTPUT
    # The step goes on in `sample_tokens`, where vllm-ascend's stages give the same reports again.
    if not outputs[output_rank]:
        return inner(outputs, output_rank)
    counts = state_of(aggregator, RankCounts)

    # A connector that expects more reports than there are ranks means each report to count.
    once_each = len(outputs) >= aggregator._expected_finished_count
    outputs = list(outputs)
    for rank, output in enumerate(outputs):
        if output is None:
            outputs[rank] = empty
        elif (
            once_each
            and (report := output.kv_connector_output)
            and (report.finished_sending or report.finished_recving)
        ):
            outputs[rank] = counts.without_repeats(rank, output, report)
    if outputs[output_rank] is empty:
        outputs[output_rank] = copy.copy(empty)

    merged = inner(outputs, output_rank)
    if merged and (report := merged.kv_connector_output):
        if report.finished_sending or report.finished_recving:
            counts.close(report.finished_sending or (), report.finished_recving or ())
        RankCounts.latest = (report, counts)
    return merged


def after_report(inner: Inner[None], scheduler: Scheduler, kv_connector_output: RankReport) -> None:
    inner(kv_connector_output)
    report, counts = RankCounts.latest
    if counts and report is kv_connector_output:
        counts.close_unawaited(scheduler)


PATCH = Patch(
    name="worker.rank-count",
    symptom="A transfer counts as finished while a rank is still at it, because another rank reported twice",
    upstream=("https://github.com/vllm-project/vllm/pull/21473",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    active_if=activity.has_ranks,
)
