"""A vLLM platform for tests, which runs the official wheel with no accelerator.

That wheel has vLLM's CPU worker, runner and attention backend, but not their C++ kernels. This
package supplies those in PyTorch: full attention and greedy sampling, with no MLA and no DCP.
It does nothing unless TORCH_CPU_PLATFORM=1.
"""

import os


def register():
    if os.environ.get("TORCH_CPU_PLATFORM") == "1":
        return "torch_cpu_platform.platform.TorchCpuPlatform"
    return None
