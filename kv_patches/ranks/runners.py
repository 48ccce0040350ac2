"""Gets at the report of a rank whose worker does not pass it on."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

from kv_patches.engine.protocols import Result
from kv_patches.runtime import Inner, wrap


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

    def record(inner: Inner[Any]) -> Any:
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
