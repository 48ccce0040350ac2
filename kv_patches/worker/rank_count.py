"""Counts a transfer's completion by rank.

Symptom: blocks are freed, or a request is resumed, while a rank is still transferring.

Cause: `KVOutputAggregator` counts reports, so a rank that reports twice stands in for one that has
not reported. A report that comes after the transfer's end opens a count that nothing closes. The
merged report is also written into the empty output that the whole process shares.

Rule: a rank counts once for a transfer. A count lasts only while the scheduler awaits that
transfer. The shared empty output is never modified.
"""

import copy
from collections.abc import Iterable
from types import ModuleType
from typing import Any, ClassVar

import wrapt

from kv_patches.runtime import VLLM, Hook, Intervention, Patch, own_class, with_arguments
from kv_patches.worker.tally import Tally

REPEATS = Intervention("repeated_rank_reports", "Reports of a transfer that the rank had already reported")


class Counts:
    """The ranks behind one aggregator's counts."""

    latest: ClassVar[tuple[Any, "Counts | None"]] = (None, None)
    """The last merged report and its source. A scheduler knows its aggregator by that report alone."""

    def __init__(self, aggregator: Any) -> None:
        self._aggregator = aggregator
        self._sends, self._loads = Tally(), Tally()

    def without_repeats(self, rank: int, output: Any) -> Any:
        report = output.kv_connector_output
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

    def close_unawaited(self, scheduler: Any) -> None:
        sends, loads = self._aggregator._send_remaining_count, self._aggregator._recv_remaining_count
        if sends or loads:
            self.close(
                [request_id for request_id in sends if request_id not in scheduler.requests],
                [request_id for request_id in loads if not _awaits_load(scheduler, request_id)],
            )
        # From 0.30, failures by request wait here for their load to finish.
        if failures := vars(self._aggregator).get("_failed_recving_pending"):
            failures -= {request_id for request_id in failures if not _awaits_load(scheduler, request_id)}


def _awaits_load(scheduler: Any, request_id: str) -> bool:
    request = scheduler.requests.get(request_id)
    if request is None:
        return False
    if request.status.name == "WAITING_FOR_REMOTE_KVS":
        return request_id not in scheduler.finished_recving_kv_req_ids
    # A request that is aborted during its load keeps its blocks until the load ends.
    return request.is_finished()


def _patch_aggregator(module: ModuleType) -> None:
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT as EMPTY

    @with_arguments
    def aggregate(wrapped: Any, aggregator: Any, outputs: list[Any], output_rank: int = 0) -> Any:
        # The step goes on in `sample_tokens`, where vllm-ascend's stages give the same reports again.
        if not outputs[output_rank]:
            return wrapped(outputs, output_rank)
        counts = vars(aggregator).get("_kv_patches_counts")
        if counts is None:
            counts = aggregator._kv_patches_counts = Counts(aggregator)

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
                outputs[rank] = counts.without_repeats(rank, output)
        if outputs[output_rank] is EMPTY:
            outputs[output_rank] = copy.copy(EMPTY)

        merged = wrapped(outputs, output_rank)
        report = merged.kv_connector_output
        if report.finished_sending or report.finished_recving:
            counts.close(report.finished_sending or (), report.finished_recving or ())
        Counts.latest = (report, counts)
        return merged

    wrapt.wrap_function_wrapper(own_class(module, "KVOutputAggregator"), "aggregate", aggregate)


@with_arguments
def _after_report(wrapped: Any, scheduler: Any, kv_connector_output: Any, *args: Any, **kwargs: Any) -> Any:
    report, source = Counts.latest
    if report is kv_connector_output:
        scheduler._kv_patches_counts = source
    result = wrapped(kv_connector_output, *args, **kwargs)
    if counts := getattr(scheduler, "_kv_patches_counts", None):
        counts.close_unawaited(scheduler)
    return result


def _patch_scheduler(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(
        own_class(module, "Scheduler"), "_update_from_kv_xfer_finished", _after_report
    )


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
            "vllm.distributed.kv_transfer.kv_connector.utils",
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
            "vllm.v1.core.sched.scheduler",
            _patch_scheduler,
            seams=(
                "Scheduler._update_from_kv_xfer_finished(kv_connector_output)",
                "Scheduler.requests",
                "Scheduler.finished_recving_kv_req_ids",
                "vllm.v1.request:Request.is_finished()",
                "vllm.v1.request:RequestStatus.WAITING_FOR_REMOTE_KVS",
            ),
        ),
    ),
)
