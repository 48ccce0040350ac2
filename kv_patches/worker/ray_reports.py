"""Carries the reports of every PP stage through Ray's compiled graph.

Symptom: with Ray's first executor, PP and a connector, no transfer ever finishes. Loads hang and
the prefill server fills up.

Cause: only the last stage's outputs leave the graph, but the aggregator waits for every rank.

Rule: each stage adds its report to what it sends the next, the last stage hands them all over with
its output, and the aggregator takes each as the report of one more rank.
"""

import copy
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.runtime import VLLM, Hook, Patch, defines, own_class, with_arguments
from kv_patches.worker.runners import has_connector, output_with, recording, take_stage_report

MODULE = "vllm.v1.executor.ray_utils"
EARLIER = "kv_patches_earlier_reports"


def run_stage(execute: Any, actor: Any, message: tuple[Any, ...]) -> Any:
    """vLLM's messages between stages have three items. The reports so far travel as a fourth."""
    from vllm.sequence import IntermediateTensors

    if not has_connector(actor.worker):
        return execute(message)
    earlier = message[3] if len(message) > 3 else ()
    with recording(actor.worker) as runner:
        result = execute(message[:3])
    if isinstance(result, tuple):
        if isinstance(runner.recorded, IntermediateTensors):
            report = take_stage_report(actor.worker.model_runner)
        else:
            report = runner.recorded and runner.recorded.kv_connector_output
        return (*result, (*earlier, report))
    if earlier:
        # It may be the shared empty output.
        result = copy.copy(result)
        setattr(result, EARLIER, earlier)
    return result


def patch_actor(module: ModuleType) -> None:
    # vLLM defines the class only where Ray is installed.
    if module.ray is None:
        return
    actor_class = own_class(module, "RayWorkerWrapper")
    wrapped = actor_class.execute_model_ray

    # Ray pickles the methods of an actor, and unpickles them before the actor has loaded any plugin.
    # A wrapt wrapper cannot be pickled, and one named as the original would turn back into it.
    def execute_model_ray(self: Any, execute_model_input: tuple[Any, ...]) -> Any:
        return run_stage(wrapped.__get__(self), self, execute_model_input)

    actor_class.execute_model_ray = execute_model_ray


@with_arguments
def _aggregate(wrapped: Any, aggregator: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if EARLIER in getattr(outputs[0], "__dict__", ()):
        earlier = [output_with(report) for output in outputs for report in vars(output).pop(EARLIER)]
        outputs = [*outputs, *earlier]
    return wrapped(outputs, *args, **kwargs)


def _patch_aggregator(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(own_class(module, "KVOutputAggregator"), "aggregate", _aggregate)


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
    hooks=(
        Hook(
            MODULE,
            patch_actor,
            seams=(
                "RayWorkerWrapper.execute_model_ray",
                "vllm.v1.worker.gpu_model_runner:GPUModelRunner.kv_connector_output",
                "vllm.v1.worker.gpu.model_runner:GPUModelRunner.execute_model_state",
                "vllm.v1.worker.gpu.model_runner:ExecuteModelState.kv_connector_output"
                " | vllm.v1.worker.gpu.kv_connector:KVConnector.post_forward(finished_req_ids)",
            ),
        ),
        Hook(
            "vllm.distributed.kv_transfer.kv_connector.utils",
            _patch_aggregator,
            seams=("KVOutputAggregator.aggregate(outputs, ...)",),
        ),
    ),
)
