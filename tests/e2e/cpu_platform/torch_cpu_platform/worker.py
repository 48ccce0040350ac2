"""vLLM's own CPU worker. Importing it puts the PyTorch kernels in place."""

import importlib.util
import os
from unittest import mock

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from torch_cpu_platform import attention, bookkeeping, nixl_threads
from torch_cpu_platform.platform import RELEASE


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
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(dim=-1).view(-1)
    # Looked up when the layer is built, and never called while custom ops are off.
    torch.ops._C.silu_and_mul = torch.ops._C.gelu_quick = None
    # The Mooncake connector asks for it.
    torch.accelerator.current_device_index = lambda: 0


class _Immediate:
    """A stream or an event. On CPU, work is done by the time that its call returns."""

    device = torch.device("cpu")
    __init__ = __enter__ = __exit__ = _nothing
    record = wait = synchronize = record_event = wait_event = wait_stream = _nothing


def _install_streams():
    """Async scheduling and PP use them. Later releases have some of these stand-ins themselves."""
    if RELEASE == (0, 18):
        torch.Event = torch.cuda.Event = torch.cuda.Stream = _Immediate
        torch.cuda.current_stream = torch.cuda.stream = _Immediate
        torch.accelerator.synchronize = torch.accelerator.empty_cache = _nothing
    for method in ("record_event", "wait_event", "synchronize"):
        setattr(torch.cuda.Stream, method, _nothing)
    torch.Tensor.record_stream = _nothing


def _ignore_pinning():
    """Pinning needs a driver, and the V2 runner asks for it whatever the platform."""
    make = torch.tensor
    torch.tensor = lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


_install_kernels()
_install_streams()
nixl_threads.install()
if os.environ.get("TRITON_INTERPRET") == "1":
    _ignore_pinning()


class TorchCpuWorker(CPUWorker):
    def init_device(self):
        # vLLM 0.18 refuses to start without these names there, though only its C++ kernels use them.
        with mock.patch.dict(os.environ, LD_PRELOAD="libtcmalloc libiomp"):
            super().init_device()
        # Up to 0.23, the CPU runner's own stand-in lacks what async scheduling calls.
        if getattr(self.model_runner, "async_output_copy_stream", None):
            self.model_runner.async_output_copy_stream = _Immediate()

    def determine_available_memory(self):
        if self.parallel_config.pipeline_parallel_size > 1:
            # It allocates the tensors that pass between the stages.
            self.model_runner.profile_run()
        return self.cache_config.kv_cache_memory_bytes or 256 << 20
