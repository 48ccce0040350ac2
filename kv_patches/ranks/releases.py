"""Where each release's model runners keep a report."""

from kv_patches.engine.addresses import CONNECTOR, REPORT
from kv_patches.ranks.runners import RankReport, RankRunner
from kv_patches.runtime import defines, members, mentions

V1_RUNNER, V2_RUNNER = "vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu.model_runner"
HAS_V1_RUNNER = defines(V1_RUNNER)
V2_ASKS_EARLY = defines(f"{V2_RUNNER}:ExecuteModelState.kv_connector_output")
V2_PREEMPTS_FIRST = mentions(f"{V2_RUNNER}:GPUModelRunner", "handle_preemptions")
WAITS_FOR_DRAFTER = defines("vllm.v1.worker.gpu.async_utils:AsyncOutput.wait_for_stream")
NAMES_FAILED_REQUESTS = defines(f"{REPORT}.failed_recving")
TAKES_METADATA = ~mentions(f"{CONNECTOR}.handle_preemptions", "preempted_req_ids")
"""On 0.18 `handle_preemptions` takes the preempted requests, and is called only if there are some."""


def pending_failures(aggregator: object) -> set[str] | None:
    """The aggregator's set of failed requests that it has not yet passed on.

    From 0.30, the loads that failed by request wait in the aggregator until they have finished.
    """
    return getattr(aggregator, "_failed_recving_pending", None)


def is_being_copied(output: object) -> bool:
    """Without async scheduling, the V2 runner of older releases waits for its output's copy itself."""
    return hasattr(output, "copy_event")


def report_on(tensors: object) -> RankReport | None:
    """The V1 runner puts a PP stage's report on its tensors."""
    return getattr(tensors, "kv_connector_output", None)


def copy_report(source: object, output: object) -> None:
    """In 0.10.0 the report is two fields, both of an output and of a stage's tensors."""
    fields = ("finished_sending", "finished_recving")
    for field in fields if hasattr(output, fields[0]) else ("kv_connector_output",):
        setattr(output, field, getattr(source, field, None))


def take_stage_report(runner: RankRunner) -> RankReport | None:
    """The report of a non-last PP stage that has run its layers, and will not be asked to sample."""
    if hasattr(runner, "kv_connector_output"):
        # The V1 runner keeps it for `sample_tokens`.
        report, runner.kv_connector_output = runner.kv_connector_output, None
        return report
    state = runner.execute_model_state
    if hasattr(state, "kv_connector_output"):
        # The V2 runner of 0.18 has asked the connector already.
        if runner.is_pooling_model:
            runner.pool()
        return state.kv_connector_output
    if runner.is_pooling_model:
        return runner.pool().kv_connector_output
    return runner.kv_connector.post_forward(state.finished_req_ids)


STAGE_REPORT_SEAMS = (
    *members(
        f"{V2_RUNNER}:GPUModelRunner", "execute_model_state", "is_pooling_model", "kv_connector", "pool()"
    ),
    f"{V2_RUNNER}:ExecuteModelState.kv_connector_output | {V2_RUNNER}:ExecuteModelState.finished_req_ids",
    f"{V2_RUNNER}:ExecuteModelState.kv_connector_output"
    " | vllm.v1.worker.gpu.kv_connector:KVConnector.post_forward(finished_req_ids)",
)
"""The seams of `take_stage_report` in the V2 runner, which every release has."""
