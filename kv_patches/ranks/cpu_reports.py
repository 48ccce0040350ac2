"""Lets every rank of vLLM 0.10's CPU worker report.

Symptom: with TP or PP and a connector, the engine dies on its first step.

Cause: `CPUWorker.execute_model` returns None on all but the driver of the last stage, and the
aggregator reads every rank's output. Only the GPU worker was changed to return one.

Rule: with a connector, every rank returns an output of its own that holds its report.
"""

import copy

from kv_patches.ranks import releases
from kv_patches.ranks.runners import RankOutput, RankWorker, has_connector, with_runner_output
from kv_patches.runtime import VLLM, Inner, Patch, activity, defines, mentions

EXECUTE = "vllm.v1.worker.cpu_worker:CPUWorker.execute_model"


def execute_model(inner: Inner[RankOutput | None], worker: RankWorker) -> RankOutput | None:
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT as EMPTY

    if not has_connector(worker):
        return inner()
    output, from_runner = with_runner_output(worker, inner)
    if output is not None:
        # The aggregator writes into the driver's output.
        return copy.copy(EMPTY) if output is EMPTY else output
    output = copy.copy(EMPTY)
    releases.copy_report(from_runner, output)
    return output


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
    messages=(
        "AttributeError: 'NoneType' object has no attribute 'finished_sending'",
        "AttributeError: 'NoneType' object has no attribute 'kv_connector_output'",
    ),
    cause="All ranks of the CPU worker but one returned no output, and the aggregator reads every rank's",
    active_if=activity.has_ranks,
)
