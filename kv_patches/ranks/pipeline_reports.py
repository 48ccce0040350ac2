"""Lets the non-last PP stages of a pooling model report.

Symptom: a pooling model with PP and a connector kills the engine on its first batch.

Cause: a non-last stage hands its report over when it is asked to sample, and a pooling model is
never asked. The stage returns None, which the aggregator refuses. The V2 runner of 0.18 returns
None even when it is asked.

Rule: with a connector, the last call of a step returns the stage's report.
"""

from kv_patches.ranks import releases, runners
from kv_patches.ranks.runners import RankOutput, RankRunner, RankWorker
from kv_patches.runtime import VLLM, Inner, Patch, activity, defines, mentions

EXECUTE = "vllm.v1.worker.gpu_worker:Worker.execute_model"


def execute_model(inner: Inner[RankOutput | None], worker: RankWorker) -> RankOutput | None:
    output = inner()
    if output is None and runners.has_connector(worker) and worker.model_runner.is_pooling_model:
        return runners.output_with(releases.take_stage_report(worker.model_runner))
    return output


def sample_tokens(inner: Inner[RankOutput | None], runner: RankRunner) -> RankOutput | None:
    state = runner.execute_model_state
    output = inner()
    if output is None and state is not None and state.kv_connector_output is not None:
        return runners.output_with(state.kv_connector_output)
    return output


PATCH = Patch(
    name="worker.pipeline-reports",
    symptom="A pooling model with PP and a connector kills the engine on its first batch",
    upstream=("https://github.com/vllm-project/vllm/pull/21473",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.35"),
    not_needed={
        "every stage pools, on the only runner": mentions(EXECUTE, "pool")
        & ~mentions(EXECUTE, "use_v2_model_runner")
        & ~defines(releases.V1_RUNNER)
    },
    messages=("assert model_runner_output is not None",),
    cause="An early PP stage returned no output, since a pooling model is never asked to sample",
    active_if=activity.has_pipeline,
)
