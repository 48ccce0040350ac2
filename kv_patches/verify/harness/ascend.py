"""Stand-ins for Huawei's `torch_npu` and CANN, so that vllm-ascend's own classes run on CPU tensors.

They take the place of the real packages on an Ascend host too, so no NPU is opened. Streams and
events do nothing, as work on a CPU is done at once. Any other name can be imported, and raises
when it is called: a harness that needs a kernel sets it on `torch_npu`.
"""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

import torch

from kv_patches.verify.harness.server.device import STREAMS, do_nothing

_PACKAGES = (
    "torch_npu",
    "acl",
    "fla_npu",
    "triton.language.extra.cann",
    "vllm_ascend.vllm_ascend_C",
    "vllm_ascend.patch.worker.patch_npugraph_ex_triton",  # It patches the graph compiler.
)


class _NeedsNpu(type):
    """A name from an NPU library. It is a class, since modules use such names as bases and in annotations."""

    def __getattr__(cls, name: str) -> Any:
        return _placeholder(cls, name)

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        raise NotImplementedError(f"{cls.__name__} needs an NPU, and no harness scripts it")


def _placeholder(owner: Any, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    placeholder = _NeedsNpu(f"{owner.__name__}.{name}", (), {})
    setattr(owner, name, placeholder)
    return placeholder


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return _placeholder(self, name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> Any:
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True) if _covers(fullname) else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is no code to run."""


def _covers(module: str) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in _PACKAGES)


def install_stand_ins() -> None:
    """Call it before the first import of vllm_ascend."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    # On an Ascend host, torch has imported the real torch_npu. That alone opens no device.
    for name in list(filter(_covers, sys.modules)):
        del sys.modules[name]
    sys.meta_path.insert(0, _Finder())
    device = importlib.import_module("torch_npu.npu")
    vars(device).update(STREAMS, set_device=do_nothing, is_available=bool, is_initialized=bool)
    vars(device).update(device_count=int, current_device=int)
    torch.npu = sys.modules["torch.npu"] = device
    extension = importlib.import_module("triton.language.extra.cann.extension")
    vars(extension)["get_element"] = lambda block, index: block[(*map(int, index), ...)]
    # Builds of vLLM for Ascend lack this extension, and the official wheel's needs a CUDA driver.
    sys.modules.setdefault("vllm.cumem_allocator", None)  # type: ignore[arg-type]
