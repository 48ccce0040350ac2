"""Lets every rank of vLLM 0.10's CPU worker report.

Symptom: with TP or PP and a connector, the engine dies on its first step.

Cause: `CPUWorker.execute_model` returns None on all but the driver of the last stage, and the
aggregator reads every rank's output. Only the GPU worker was changed to return one.

Rule: with a connector, every rank returns an output of its own that holds its report.
"""

import copy
from collections.abc import Callable
from types import ModuleType

from kv_patches.ranks.runners import RankOutput, RankWorker, has_connector, with_runner_output
from kv_patches.runtime import VLLM, Hook, Patch, activity, defines, mentions, own_class, wrap

MODULE = "vllm.v1.worker.cpu_worker"
EXECUTE = f"{MODULE}:CPUWorker.execute_model"


def _execute_model(inner: Callable[[], RankOutput | None], worker: RankWorker) -> RankOutput | None:
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT as EMPTY

    if not has_connector(worker):
        return inner()
    output, from_runner = with_runner_output(worker, inner)
    if output is not None:
        # The aggregator writes into the driver's output.
        return copy.copy(EMPTY) if output is EMPTY else output
    output = copy.copy(EMPTY)
    # In 0.10.0 the report is two fields, both of an output and of a stage's tensors.
    fields = ("finished_sending", "finished_recving")
    for field in fields if hasattr(EMPTY, fields[0]) else ("kv_connector_output",):
        setattr(output, field, getattr(from_runner, field, None))
    return output


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "CPUWorker"), "execute_model", _execute_model)


PATCH = Patch(
    name="worker.cpu-reports",
    symptom="On CPUs, the engine dies on its first step with TP or PP and a connector",
    upstream=("https://github.com/vllm-project/vllm/pull/21473",),
    engine=VLLM,
    offered=">=0.10",
    tested=VLLM.tested("<0.11"),
    not_needed={
        "every rank of the CPU worker returns its output": defines(EXECUTE)
        & ~mentions(EXECUTE, "is_driver_worker")
    },
    hooks=(
        Hook(
            MODULE,
            _apply,
            seams=(
                "CPUWorker.execute_model(scheduler_output)",
                "CPUWorker.model_runner",
                "vllm.v1.outputs:EMPTY_MODEL_RUNNER_OUTPUT",
                "vllm.v1.outputs:ModelRunnerOutput.finished_sending"
                " | vllm.v1.outputs:ModelRunnerOutput.kv_connector_output",
            ),
        ),
    ),
    messages=(
        "AttributeError: 'NoneType' object has no attribute 'finished_sending'",
        "AttributeError: 'NoneType' object has no attribute 'kv_connector_output'",
    ),
    cause="All ranks of the CPU worker but one returned no output, and the aggregator reads every rank's",
    active_if=activity.has_ranks,
)
