"""Lets the non-last PP stages of a pooling model report.

Symptom: a pooling model with PP and a connector kills the engine on its first batch.

Cause: a non-last stage hands its report over when it is asked to sample, and a pooling model is
never asked. The stage returns None, which the aggregator refuses. The V2 runner of 0.18 returns
None even when it is asked.

Rule: with a connector, the last call of a step returns the stage's report.
"""

from collections.abc import Callable
from types import ModuleType

from kv_patches.ranks import runners
from kv_patches.ranks.runners import V1_RUNNER, V2_RUNNER, RankOutput, RankRunner, RankWorker
from kv_patches.runtime import VLLM, Hook, Patch, activity, defines, mentions, own_class, wrap

WORKER = "vllm.v1.worker.gpu_worker"
EXECUTE = f"{WORKER}:Worker.execute_model"


def _execute_model(inner: Callable[[], RankOutput | None], worker: RankWorker) -> RankOutput | None:
    output = inner()
    if output is None and runners.has_connector(worker) and worker.model_runner.is_pooling_model:
        return runners.output_with(runners.take_stage_report(worker.model_runner))
    return output


def _sample_tokens(inner: Callable[[], RankOutput | None], runner: RankRunner) -> RankOutput | None:
    state = runner.execute_model_state
    output = inner()
    if output is None and state is not None and state.kv_connector_output is not None:
        return runners.output_with(state.kv_connector_output)
    return output


def _patch_worker(module: ModuleType) -> None:
    wrap(own_class(module, "Worker"), "execute_model", _execute_model)


def _patch_v2_runner(module: ModuleType) -> None:
    wrap(own_class(module, "GPUModelRunner"), "sample_tokens", _sample_tokens)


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
        & ~defines(V1_RUNNER)
    },
    hooks=(
        Hook(
            WORKER,
            _patch_worker,
            seams=(
                "Worker.execute_model(scheduler_output)",
                "Worker.model_runner",
                *runners.STAGE_REPORT_SEAMS,
            ),
        ),
        runners.v1_runner_check(WORKER),
        Hook(
            V2_RUNNER,
            _patch_v2_runner,
            seams=("GPUModelRunner.sample_tokens(grammar_output)", "GPUModelRunner.execute_model_state"),
            when=defines(f"{V2_RUNNER}:ExecuteModelState.kv_connector_output"),
        ),
    ),
    messages=("assert model_runner_output is not None",),
    cause="An early PP stage returned no output, since a pooling model is never asked to sample",
    active_if=activity.has_pipeline,
)
