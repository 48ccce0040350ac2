"""Makes this process a host for engine classes: no accelerator, no network, the plugin loaded."""

import contextlib
import importlib.util
import os
import random
import socket
from collections import deque

ENVIRONMENT = {
    # Keeps hardware plugins out.
    "VLLM_PLUGINS": "kv_patches",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    # Without these, vLLM finds its address through a public resolver and posts usage statistics.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "MC_FORCE_TCP": "1",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
}
_given_out: deque[int] = deque(maxlen=256)


def free_ports(count: int) -> int:
    """The first of `count` free loopback ports in a row.

    They lie above Mooncake's range and below the kernel's, so nothing takes one before its server starts.
    """
    for _ in range(100):
        first = random.SystemRandom().randrange(20000, 32000 - count)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            if first not in _given_out:
                _given_out.append(first)
                return first
    raise OSError(f"found no {count} free ports in a row on 127.0.0.1")


def free_port() -> int:
    return free_ports(1)


def prepare(load_plugins: bool = True) -> None:
    """Call it before any engine import. KV_PATCHES decides what is patched, as it does in a server."""
    os.environ.update(ENVIRONMENT)
    import vllm.platforms

    from kv_patches.verify.harness import triton_on_cpu

    vllm.platforms.current_platform = _platform()
    triton_on_cpu.install()
    if importlib.util.find_spec("vllm_ascend"):
        from kv_patches.verify.harness import ascend

        ascend.install_stand_ins()

    if load_plugins:
        from vllm.plugins import load_general_plugins

        load_general_plugins()


def _platform() -> object:
    from vllm.platforms.cpu import CpuPlatform

    class HostPlatform(CpuPlatform):
        @classmethod
        def import_kernels(cls) -> None:
            """The official wheels have no CPU kernels, and no harness runs one."""

        @classmethod
        def get_accelerator_view_from_cpu_tensor(cls, cpu_tensor: object) -> object:
            return cpu_tensor

        @classmethod
        def check_and_update_config(cls, vllm_config: object) -> None:
            """The CPU platform's own would turn async scheduling off."""

    return HostPlatform()
