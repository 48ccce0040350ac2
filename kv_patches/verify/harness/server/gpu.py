"""vLLM's GPU worker, with its V1 or V2 model runner."""

import importlib
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.distributed import get_pp_group
from vllm.v1.worker import gpu_worker

from kv_patches.verify.harness.server import device, drafter
from kv_patches.verify.harness.server.model import ScriptedModel


def make_worker(config: Any, model: ScriptedModel, v2: bool) -> Any:
    module = importlib.import_module(
        "vllm.v1.worker.gpu.model_runner" if v2 else "vllm.v1.worker.gpu_model_runner"
    )
    device.install(module)
    worker = gpu_worker.Worker(config, 0, get_pp_group().rank, "")
    worker.device = torch.device("cpu")
    loader = SimpleNamespace(load_model=lambda **configs: model)
    scripted = {"get_model_loader": lambda config: loader, "init_speculator": drafter.Speculator}
    with mock.patch.dict(vars(module), scripted):
        runner = worker.model_runner = module.GPUModelRunner(config, worker.device)
        if hasattr(runner, "drafter"):
            drafter.script_v1(runner.drafter)
        model.adapters.give_to(runner)
        runner.load_model()
    if hasattr(gpu_worker, "row_specs"):  # The newest releases check what a PP stage receives.
        worker._pp_recv_specs = gpu_worker.row_specs(model.make_empty_intermediate_tensors(1).tensors)
    if hasattr(worker, "_pp_transport") and get_pp_group().world_size > 1:
        worker._pp_transport = _stage_transport(model)
    return worker


def _stage_transport(model: ScriptedModel) -> Any:
    """From 0.36 it carries the hidden states between PP stages. Every stage here declares the same ones."""
    from vllm.distributed import pp_transport

    if not hasattr(pp_transport, "intermediate_tensor_specs"):  # 0.35 needs none for NCCL.
        return None

    def gather(gathered: list[Any], own: object, group: object) -> None:
        gathered[:] = [own] * len(gathered)

    specs = pp_transport.intermediate_tensor_specs(model.make_empty_intermediate_tensors(1), frozenset())
    with mock.patch.object(torch.distributed, "all_gather_object", gather):
        return pp_transport.NcclTransport(get_pp_group(), specs)
