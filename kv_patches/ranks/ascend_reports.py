"""Lets the non-last PP stages of vllm-ascend's worker report in full.

Symptom: with PP, a load that failed on an early stage goes unnoticed, and a pooling model answers
from blocks that were never filled. On the V2 runner a pooling model kills the engine.

Cause: `NPUWorker.execute_model` passes a stage's report on only if it has a finished transfer, and
drops one that has only failed blocks, statistics or events. On the V2 runner it returns None.

Rule: a stage's report is returned whole, whatever it holds.
"""

from kv_patches.ranks import releases, runners
from kv_patches.ranks.runners import RankOutput, RankWorker
from kv_patches.runtime import ASCEND, Inner, Patch, activity


def execute_model(inner: Inner[RankOutput | None], worker: RankWorker) -> RankOutput | None:
    from vllm.sequence import IntermediateTensors

    if not runners.has_connector(worker):
        return inner()
    output, tensors = runners.with_runner_output(worker, inner)
    if not isinstance(tensors, IntermediateTensors):
        return output
    if output is None:
        # Other models report when they are asked to sample.
        pooling = worker.model_runner.is_pooling_model
        return runners.output_with(releases.take_stage_report(worker.model_runner)) if pooling else None
    if output.kv_connector_output is None:
        return runners.output_with(releases.report_on(tensors))
    return output


PATCH = Patch(
    name="worker.ascend-reports",
    symptom="On Ascend with PP, a load that fails on an early stage goes unnoticed",
    upstream=("https://github.com/vllm-project/vllm/pull/21473",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(),
    not_needed={},
    active_if=activity.has_pipeline,
)
