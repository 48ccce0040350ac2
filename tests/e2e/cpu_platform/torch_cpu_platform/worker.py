"""vLLM's own CPU worker. Importing it puts the PyTorch kernels in place."""

import importlib.util

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from torch_cpu_platform import attention, bookkeeping


def _nothing(*_, **__):
    return None


def _install_kernels():
    if importlib.util.find_spec("vllm._cpu_ops"):
        from vllm import _cpu_ops as ops

        vars(ops).update(bookkeeping.KERNELS)
    else:
        from vllm import _custom_ops as ops

    ops.cpu_attn_get_scheduler_metadata = _nothing
    ops.cpu_attn_reshape_and_cache = attention.write_cache
    ops.cpu_attention_with_kv_cache = attention.attend
    torch.ops._C.compute_slot_mapping_kernel_impl = attention.compute_slot_mapping
    torch.ops._C.init_cpu_memory_env = _nothing
    # Looked up when the layer is built, and never called while custom ops are off.
    torch.ops._C.silu_and_mul = None
    # The Mooncake connector asks for it.
    torch.accelerator.current_device_index = lambda: 0
    # The V2 runner uses these with PP.
    for method in ("record_event", "wait_event", "synchronize"):
        setattr(torch.cuda.Stream, method, _nothing)
    torch.Tensor.record_stream = _nothing


_install_kernels()


class TorchCpuWorker(CPUWorker):
    def determine_available_memory(self):
        if self.parallel_config.pipeline_parallel_size > 1:
            # It allocates the tensors that pass between the stages.
            self.model_runner.profile_run()
        return self.cache_config.kv_cache_memory_bytes or 256 << 20
