"""What the package wraps on the workers and in the aggregator, and in which order."""

import functools
from types import ModuleType
from typing import Any

from kv_patches.engine.addresses import RUNNER_OUTPUT
from kv_patches.engine.targets import AGGREGATOR, SCHEDULER, V1_RUNNER, V2_RUNNER
from kv_patches.ranks import (
    cpu_reports,
    drafter_writes,
    nan_counts,
    pipeline_reports,
    preemption_order,
    rank_count,
    ray_reports,
    releases,
)
from kv_patches.runtime import Patch, Row, Target, members, own_class, wrap

WORKER = Target("vllm.v1.worker.gpu_worker:Worker")
RAY = Target("vllm.v1.executor.ray_utils")
_COUNT, _PIPELINE, _RAY = rank_count.PATCH, pipeline_reports.PATCH, ray_reports.PATCH
EXECUTE = "execute_model(scheduler_output)"
_EMPTY = "vllm.v1.outputs:EMPTY_MODEL_RUNNER_OUTPUT"


def nan_count_rows(patch: Patch) -> tuple[Row, ...]:
    """The rows that give each request the count of NaNs in its own logits."""
    counts, if_counted = nan_counts.V1Counts, nan_counts.are_counted
    on_v1 = functools.partial(V1_RUNNER.each, rule=counts, only_if=if_counted)
    drafts = "vllm.v1.spec_decode.metadata:SpecDecodeMetadata.cu_num_sampled_tokens"
    of_v2 = (
        *members("vllm.v1.worker.gpu.sample.output:SamplerOutput", "num_nans", "sampled_token_ids"),
        *members("vllm.v1.worker.gpu.input_batch:InputBatch", "cu_num_logits", "num_reqs"),
    )
    sample = "sample(hidden_states, input_batch, ...)"
    return (
        on_v1("_sample(logits, spec_decode_metadata)", counts.sample, patch, uses=[drafts]),
        on_v1("_bookkeeping_sync(scheduler_output, sampler_output, logits, ...)", counts.count, patch),
        V2_RUNNER.each(sample, nan_counts.sample_on_v2, patch, only_if=if_counted, uses=of_v2),
    )


def preemption_order_rows(*patches: Patch | str) -> tuple[Row, ...]:
    """The rows that have the V2 runner call `handle_preemptions` before a step writes to any block."""
    seam, rule = "update_requests(scheduler_output)", preemption_order.update_requests
    calls_it_late = releases.TAKES_METADATA & ~releases.V2_PREEMPTS_FIRST
    return (V2_RUNNER.wrap(seam, rule, *patches, uses=preemption_order.SEAMS, when=calls_it_late),)


def drafter_rows(*patches: Patch | str) -> tuple[Row, ...]:
    """For the patches that count on a step's writes having landed when its output is back."""
    return (
        V2_RUNNER.each(
            "sample_tokens(grammar_output)",
            drafter_writes.sample_tokens,
            *patches,
            only_if=drafter_writes.has_drafts_and_transfers,
            uses=drafter_writes.SEAMS,
            when=~releases.WAITS_FOR_DRAFTER,
        ),
    )


def stage_report_rows(target: Target, patch: Patch) -> tuple[Row, ...]:
    """Declares what `releases.take_stage_report` touches in the two runners."""
    in_v1 = members(f"{releases.V1_RUNNER}:GPUModelRunner", "kv_connector_output", "is_pooling_model")
    return target.used(patch, uses=releases.STAGE_REPORT_SEAMS), target.used(
        patch, uses=in_v1, when=releases.HAS_V1_RUNNER
    )


def patch_actor(module: ModuleType) -> None:
    """Wraps the method with which a Ray actor runs its PP stage.

    Ray derives a class from the actor's, whose methods call the base's, and pickles it for the nodes.

    A node may lack the package, so the pickle must not name it. The patched method therefore keeps the
    original's name, under which it is pickled, and cannot be one of wrapt's, which refuse to be. An
    actor unpickles it as the original before it loads any plugin, so there the derived class is wrapped.
    """
    # vLLM defines the class only where Ray is installed.
    if module.ray is None:
        return
    actor_class = own_class(module, "RayWorkerWrapper")
    original = actor_class.execute_model_ray

    @functools.wraps(original)
    def execute_model_ray(
        self: ray_reports.RayActor, execute_model_input: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return ray_reports.run_stage(
            lambda message: original(self, message, *args, **kwargs), self, execute_model_input
        )

    actor_class.execute_model_ray = execute_model_ray
    for derived in actor_class.__subclasses__():
        if "execute_model_ray" in vars(derived):
            wrap(derived, "execute_model_ray", ray_reports.run_stage)


ROWS = (
    # Ray's is outermost, so that the stages that it adds count as ranks.
    AGGREGATOR.wrap("aggregate(outputs, ...)", ray_reports.aggregate, _RAY),
    AGGREGATOR.wrap(
        "aggregate(outputs, output_rank)", rank_count.aggregate, _COUNT, uses=(_EMPTY, *rank_count.SEAMS)
    ),
    AGGREGATOR.imported(rank_count.turn_on, _COUNT),
    AGGREGATOR.used(_COUNT, uses=["_failed_recving_pending"], when=releases.NAMES_FAILED_REQUESTS),
    SCHEDULER.each(
        "_update_from_kv_xfer_finished(kv_connector_output)",
        rank_count.after_report,
        _COUNT,
        only_if=lambda scheduler: scheduler.connector is not None,
        uses=("connector", "requests", "finished_recving_kv_req_ids"),
    ),
    WORKER.wrap(EXECUTE, pipeline_reports.execute_model, _PIPELINE, uses=["model_runner"]),
    *stage_report_rows(WORKER, _PIPELINE),
    V2_RUNNER.wrap(
        "sample_tokens(grammar_output)",
        pipeline_reports.sample_tokens,
        _PIPELINE,
        when=releases.V2_ASKS_EARLY,
    ),
    Target("vllm.v1.worker.cpu_worker:CPUWorker").wrap(
        EXECUTE,
        cpu_reports.execute_model,
        cpu_reports.PATCH,
        uses=(
            "model_runner",
            _EMPTY,
            f"{RUNNER_OUTPUT}.finished_sending | {RUNNER_OUTPUT}.kv_connector_output",
        ),
    ),
    RAY.imported(patch_actor, _RAY, uses=["RayWorkerWrapper.execute_model_ray"]),
    *stage_report_rows(RAY, _RAY),
)
