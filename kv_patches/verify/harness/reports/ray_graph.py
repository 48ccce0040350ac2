"""vLLM's Ray actors, called in the order of its compiled graph, with no cluster."""

import functools
import importlib.util
import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm.v1.executor import ray_utils

from kv_patches.ranks import adapter, ray_reports
from kv_patches.runtime import activation
from kv_patches.runtime.assessment import State
from kv_patches.verify import NotApplicable
from kv_patches.verify.harness.reports import stages


@functools.cache
def _actor_class() -> Any:
    """vLLM defines it only where Ray is installed. Elsewhere its module is run again, on a scripted Ray."""
    if ray_utils.ray is not None:
        return ray_utils.RayWorkerWrapper
    spec: Any = importlib.util.spec_from_file_location("ray_utils_on_scripted_ray", ray_utils.__file__)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    names = ("ray", "ray.util", "ray.util.placement_group", "ray._private.state")
    with mock.patch.dict(sys.modules, dict.fromkeys(names, mock.MagicMock())):
        spec.loader.exec_module(module)
    if activation.states().get(ray_reports.PATCH.name) is State.APPLIED:
        adapter.patch_actor(module)
    return module.RayWorkerWrapper


class Graph:
    def __init__(self, pp: int, tp: int, connector: bool = True) -> None:
        if not importlib.util.find_spec("vllm.v1.executor.ray_executor"):
            raise NotApplicable("Ray's executor uses no compiled graph")
        self.runners = [stages.V1Runner(last=stage == pp - 1) for stage in range(pp) for _ in range(tp)]
        """In the order of the ranks."""
        self.actors = [self._actor(runner, connector) for runner in self.runners]
        self._columns = [self.actors[column::tp] for column in range(tp)]

    @staticmethod
    def _actor(runner: Any, connector: bool) -> Any:
        actor = object.__new__(_actor_class())
        config = SimpleNamespace(kv_transfer_config=object() if connector else None)
        actor.worker = SimpleNamespace(model_runner=runner, vllm_config=config)
        actor.compiled_dag_cuda_device_set = True
        return actor

    def execute(self, tokens: int = 1) -> list[Any]:
        """What leaves the graph: one output for each rank of the last stage."""
        results = []
        for column in self._columns:
            message = (stages.step(tokens), None)
            for actor in column:
                with stages.on_stage(type(actor), actor.worker.model_runner.last):
                    message = stages.between_processes(actor.execute_model_ray(message))
            results.append(message)
        return results
