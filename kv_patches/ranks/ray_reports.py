"""Carries the reports of every PP stage through Ray's compiled graph.

Symptom: with Ray's first executor, PP and a connector, no transfer ever finishes. Loads hang and
the prefill server fills up.

Cause: only the last stage's outputs leave the graph, but the aggregator waits for every rank.

Rule: each stage adds its report to the step that it passes on, the last stage hands them all over with
its output, and the aggregator takes each as the report of one more rank.
"""

import copy
from typing import Any, Protocol

from kv_patches.engine.added_fields import EARLIER_REPORTS
from kv_patches.ranks import releases, runners
from kv_patches.ranks.runners import RankOutput, RankWorker
from kv_patches.runtime import VLLM, Inner, Patch, activity, defines

StageMessage = tuple[Any, ...]
"""The step, its grammar output and, after the first stage, the tensors."""


class RayActor(Protocol):
    worker: RankWorker


def run_stage(
    inner: Inner[StageMessage | RankOutput], actor: RayActor, execute_model_input: StageMessage
) -> StageMessage | RankOutput:
    from vllm.sequence import IntermediateTensors

    if not runners.has_connector(actor.worker):
        return inner(execute_model_input)
    earlier = vars(execute_model_input[0]).get(EARLIER_REPORTS, ())
    result, from_runner = runners.with_runner_output(actor.worker, lambda: inner(execute_model_input))
    if isinstance(result, tuple):
        if isinstance(from_runner, IntermediateTensors):
            report = releases.take_stage_report(actor.worker.model_runner)
        else:
            report = from_runner and from_runner.kv_connector_output
        step = copy.copy(result[0])
        setattr(step, EARLIER_REPORTS, (*earlier, report))
        return (step, *result[1:])
    if earlier:
        # It may be the shared empty output.
        result = copy.copy(result)
        setattr(result, EARLIER_REPORTS, earlier)
    return result


def aggregate(
    inner: Inner[RankOutput | None], aggregator: object, outputs: list[RankOutput]
) -> RankOutput | None:
    if outputs[0] is None or EARLIER_REPORTS not in vars(outputs[0]):
        return inner(outputs)
    earlier = [report for output in outputs for report in vars(output).pop(EARLIER_REPORTS, ())]
    return inner([*outputs, *map(runners.output_with, earlier)])


PATCH = Patch(
    name="worker.ray-reports",
    symptom="With Ray's compiled graph and PP, no transfer ever finishes",
    upstream=("https://github.com/vllm-project/vllm/pull/21473",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.33"),
    not_needed={
        "Ray's executor uses no compiled graph": defines("vllm.v1.executor.ray_executor_v2")
        & ~defines("vllm.v1.executor.ray_executor")
    },
    active_if=lambda config: (
        activity.has_pipeline(config) and config.parallel_config.distributed_executor_backend == "ray"
    ),
)
