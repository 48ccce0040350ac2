"""vllm-ascend's worker, with its V1 or V2 model runner, as far as they run without an NPU."""

import functools
import importlib
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.v1.worker.gpu import model_runner as vllm_v2
from vllm_ascend import ascend_config
from vllm_ascend.ops.triton import triton_utils
from vllm_ascend.worker import worker

from kv_patches.verify.harness.server import device, drafter
from kv_patches.verify.harness.server.model import Recurrent, ScriptedModel

vars(triton_utils).update(_NUM_AICORE=1, _NUM_VECTORCORE=1)
vars(torch.ops._C_ascend).update(get_npu_view_from_cpu_tensor=lambda tensor: tensor)


def _plain_caches(config: Any, *args: object, **kwargs: object) -> dict[str, torch.Tensor]:
    """In place of the layout that the NPU's kernels need."""
    layers = config.compilation_config.static_forward_context
    for layer in layers.values():
        shape = (2 * layer.block_size,) if isinstance(layer, Recurrent) else (1, layer.block_size, 2)
        layer.kv_cache = torch.zeros(config.cache_config.num_gpu_blocks, *shape)
    caches = {name: layer.kv_cache for name, layer in layers.items()}
    for layer in layers.values():
        if isinstance(layer, Recurrent):  # It has a list of states.
            layer.kv_cache = [layer.kv_cache]
    return caches


def make_worker(config: Any, model: ScriptedModel, v2: bool) -> Any:
    module = importlib.import_module(f"vllm_ascend.worker.{'v2.model_runner' if v2 else 'model_runner_v1'}")
    device.install(module)
    ascend_config.init_ascend_config(config)
    scripted = {
        "get_model": lambda **configs: model,
        "get_model_loader": lambda config: SimpleNamespace(load_model=lambda **configs: model),
        "get_attn_backend": lambda *args, **kwargs: model.stack[0].get_attn_backend(),
        "init_speculator": drafter.Speculator,
    }
    with (
        mock.patch.dict(vars(module), scripted),
        mock.patch.dict(vars(vllm_v2), scripted),
        mock.patch.object(torch.distributed, "get_backend", lambda group: "gloo"),
    ):
        runner = module.NPUModelRunner(config, torch.device("cpu"))
        if vars(runner).get("drafter"):
            drafter.script_v1(runner.drafter)
            runner.drafter.attn_layer_names = [model.stack[0].name]
        model.adapters.give_to(runner)
        runner.load_model()
    if not v2 and "select_common_block_size" not in vars(module):  # 0.18 takes whole numbers alone.
        backend, size = model.stack[0].get_attn_backend(), config.cache_config.block_size
        backend.get_supported_kernel_block_sizes = staticmethod(lambda: [size])

    def initialize(inner: Any, cache_config: Any) -> None:
        with mock.patch.object(vllm_v2, "init_kv_cache", runner.initialize_kv_cache_tensors):
            inner(cache_config)

    runner.initialize_kv_cache = functools.partial(initialize, runner.initialize_kv_cache)
    runner.initialize_kv_cache_tensors = functools.partial(_plain_caches, config)
    runner.get_kv_cache_spec = lambda: {layer.name: layer.get_kv_cache_spec(config) for layer in model.stack}
    runner._init_kv_zero_meta = device.do_nothing
    runner.kv_block_zeroer = SimpleNamespace(zero_block_ids=device.do_nothing)
    made = object.__new__(worker.NPUWorker)  # Its `__init__` opens the device.
    vars(made).update(vllm_config=config, model_runner=runner, profiler=None, _pp_send_work=[])
    vars(made).update(log_memory_stats=device.do_nothing, use_v2_model_runner=v2)
    made.parallel_config = config.parallel_config
    return made
