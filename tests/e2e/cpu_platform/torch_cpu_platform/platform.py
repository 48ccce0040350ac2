import importlib.metadata
import os

from packaging.version import Version
from vllm.platforms.cpu import CpuPlatform

RELEASE = Version(importlib.metadata.version("vllm")).release[:2]


class TorchCpuPlatform(CpuPlatform):
    # vLLM places its Ray workers on devices. A cluster can be told that it has some.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls):
        """The worker's module supplies them."""

    @classmethod
    def set_device(cls, device):
        """There is only one."""

    @classmethod
    def discover_numa_topology(cls):
        """Otherwise NIXL's connector pins every server's workers to the same core."""
        return []

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        if RELEASE in ((0, 18), (0, 23), (0, 24)):
            return "torch_cpu_platform.flash_layout.FlashLayoutBackend"
        return super().get_attn_backend_cls(*args, **kwargs)

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        """The newest releases have a runner that needs no Triton."""
        return os.environ.get("TRITON_INTERPRET") != "1"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The CPU platform's own would force spawn, and turn off the async scheduling under test."""
        if vllm_config.model_config is not None:
            vllm_config.model_config.disable_cascade_attn = True
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "torch_cpu_platform.worker.TorchCpuWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        if hasattr(vllm_config.kernel_config, "enable_jit_warmup"):
            vllm_config.kernel_config.enable_jit_warmup = False
