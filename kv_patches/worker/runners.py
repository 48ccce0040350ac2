"""Gets at the report of a rank whose worker does not pass it on. The model runners' differences end here."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, Protocol

import wrapt


class Report(Protocol):
    """vLLM's `KVConnectorOutput`."""

    finished_sending: set[str] | None
    finished_recving: set[str] | None
    failed_recving: set[str]
    """From 0.30."""


class RunnerOutput(Protocol):
    kv_connector_output: Report | None


class _Recorder(wrapt.ObjectProxy):  # type: ignore[type-arg]
    _self_output: Any = None

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        self._self_output = self.__wrapped__.execute_model(*args, **kwargs)
        return self._self_output

    @property
    def recorded(self) -> Any:
        return self._self_output


@contextlib.contextmanager
def recording(worker: Any) -> Iterator[Any]:
    """Yields an object whose `recorded` is what the runner's `execute_model` gave the worker."""
    runner = worker.model_runner
    worker.model_runner = recorder = _Recorder(runner)
    try:
        yield recorder
    finally:
        worker.model_runner = runner


def has_connector(worker: Any) -> bool:
    """The executors go by the same test when they collect every rank's output."""
    return worker.vllm_config.kv_transfer_config is not None


def output_with(report: Any) -> Any:
    """An output of its own that has no tokens."""
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

    output = copy.copy(EMPTY_MODEL_RUNNER_OUTPUT)
    output.kv_connector_output = report
    return output


def take_stage_report(runner: Any) -> Any:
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
