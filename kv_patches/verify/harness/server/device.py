"""Lets the GPU model runners work on CPU tensors. Work is done at once, so nothing has to be waited for."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from kv_patches.runtime import wrap


def do_nothing(*args: object, **kwargs: object) -> None:
    pass


class Event:
    __init__ = record = wait = synchronize = do_nothing

    def query(self) -> bool:
        return True


class Stream(Event):
    device = torch.device("cpu")
    wait_event = wait_stream = __enter__ = __exit__ = do_nothing

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


class _NoProfiler(contextlib.nullcontext[Any]):
    """The engine's own collects garbage twice, which takes longer than a whole schedule."""

    consumed_memory = 0

    def __init__(self, *args: object) -> None:
        super().__init__(self)


STREAMS = {
    "Event": Event,
    "Stream": Stream,
    "current_stream": Stream,
    "stream": contextlib.nullcontext,
    "set_stream": do_nothing,
    "synchronize": do_nothing,
    "empty_cache": do_nothing,
}
_IN_ENGINE_MODULES = {
    "DeviceMemoryProfiler": _NoProfiler,
    "num_compute_units": lambda *args: 1,
    "is_uva_available": lambda: True,
    "get_accelerator_view_from_cpu_tensor": lambda tensor: tensor,
    "prepare_communication_buffer_for_model": do_nothing,
    "initialize_mamba_ssu_backend": do_nothing,
    "_load_logitsprocs_plugins": list,  # It would read every installed package's metadata for each runner.
}


def _unpinned(make: Callable[..., Any], *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
    return make(*args, **kwargs)


@functools.cache
def _replace_torchs() -> None:
    vars(torch.cuda).update(STREAMS)
    vars(torch.accelerator).update(STREAMS, current_device_index=int)
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(dim=-1).view(-1)  # 0.32's V1 sampler on a CPU
    vars(torch).update(Event=Event, Stream=Stream)
    vars(torch.ops._C).update(greedy_argmax=lambda logits: logits.argmax(dim=-1).view(-1))
    for name in ("empty", "empty_like", "zeros", "ones", "full", "tensor", "arange"):
        wrap(torch, name, _unpinned)
    new_empty = torch.Tensor.new_empty
    torch.Tensor.new_empty = lambda tensor, *args, **kwargs: _unpinned(new_empty, tensor, *args, **kwargs)
    for name, method in {"pin_memory": torch.clone, "record_stream": do_nothing}.items():
        setattr(torch.Tensor, name, lambda tensor, *args, method=method: method(tensor))


@functools.cache
def install(runner: ModuleType) -> None:
    """Once for each runner, since its import brings more modules that ask about the device."""
    _replace_torchs()
    for name, module in list(sys.modules.items()):
        if name.startswith(("vllm.v1.", "vllm_ascend.worker.", "vllm_ascend.patch.worker.")):
            vars(module).update(
                {key: _IN_ENGINE_MODULES[key] for key in _IN_ENGINE_MODULES if key in vars(module)}
            )
