"""Gets at the report of a rank whose worker does not pass it on. The model runners' differences end here."""

import copy
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from kv_patches.runtime import Hook, defines, members, wrap

V1_RUNNER = "vllm.v1.worker.gpu_model_runner"
V2_RUNNER = "vllm.v1.worker.gpu.model_runner"

Result = TypeVar("Result")


class RankReport(Protocol):
    """vLLM's `KVConnectorOutput`."""

    finished_sending: set[str] | None
    finished_recving: set[str] | None
    failed_recving: set[str]
    """From 0.30."""


class RankOutput(Protocol):
    """What a rank returns for a step, or the tensors of a PP stage on the V1 runner."""

    kv_connector_output: RankReport | None


class RankRunner(Protocol):
    is_pooling_model: bool
    kv_connector_output: RankReport | None
    """V1 alone. The rest is V2's."""
    execute_model_state: Any
    kv_connector: Any

    def pool(self) -> RankOutput: ...


class RankWorker(Protocol):
    model_runner: RankRunner
    vllm_config: Any


def with_runner_output(worker: RankWorker, call: Callable[[], Result]) -> tuple[Result, Any]:
    """What `call` returns, and what the runner's `execute_model` returned to it."""
    seen = [None]

    def record(inner: Callable[[], Any]) -> Any:
        seen[0] = inner()
        return seen[0]

    with wrap(worker.model_runner, "execute_model", record):
        return call(), seen[0]


def has_connector(worker: RankWorker) -> bool:
    """Whether the server has a connector, by the test with which executors collect every rank's output."""
    return worker.vllm_config.kv_transfer_config is not None


def output_with(report: RankReport | None) -> RankOutput:
    """A new model runner output that has only this report, and no tokens."""
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

    output = copy.copy(EMPTY_MODEL_RUNNER_OUTPUT)
    output.kv_connector_output = report
    return output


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


def v1_runner_check(module: str) -> Hook:
    """A hook that only checks the seams of `take_stage_report` in the V1 runner, if the build has one."""
    seams = members(f"{V1_RUNNER}:GPUModelRunner", "kv_connector_output", "is_pooling_model")
    return Hook(module, lambda _: None, seams, when=defines(V1_RUNNER))
