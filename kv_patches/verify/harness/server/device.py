"""Lets the GPU model runners work on CPU tensors. Work is done at once, so nothing has to be waited for."""

import contextlib
import functools
import importlib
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


class Generator(torch.Generator):
    """As a device's, its state is a seed and an offset, which each draw moves on by 4."""

    _seed = _offset = 0

    def manual_seed(self, seed: int) -> "Generator":
        self._seed, self._offset = seed, 0
        return super().manual_seed(seed)

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        self._offset = offset

    def get_state(self) -> torch.Tensor:
        return torch.tensor([self._seed, self._offset])

    def set_state(self, state: torch.Tensor) -> None:
        self._seed, self._offset = state.tolist()

    def start_draw(self) -> None:
        super().manual_seed(hash((self._seed, self._offset)))
        self._offset += 4


def _drawing(draw: Callable[..., Any]) -> Callable[..., Any]:
    def method(tensor: torch.Tensor, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
        if isinstance(generator, Generator):
            generator.start_draw()
        return draw(tensor, *args, generator=generator, **kwargs)

    return method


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


def _sample_as_on_a_device(init: Callable[[], None], sampler: Any) -> None:
    """The CPU's way ignores every seed in a step that has a request without one."""
    init()
    sampler.forward = sampler.forward_native


def _unpinned(make: Callable[..., Any], *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
    return make(*args, **kwargs)


@functools.cache
def _replace_torchs() -> None:
    vars(torch.cuda).update(STREAMS)
    vars(torch.accelerator).update(STREAMS, current_device_index=int)
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(dim=-1).view(-1)  # 0.32's V1 sampler on a CPU
    vars(torch).update(Event=Event, Stream=Stream, Generator=Generator)
    for name in ("exponential_", "uniform_"):
        setattr(torch.Tensor, name, _drawing(getattr(torch.Tensor, name)))
    vars(torch.ops._C).update(greedy_argmax=lambda logits: logits.argmax(dim=-1).view(-1))
    for name in ("empty", "empty_like", "zeros", "ones", "full", "tensor", "arange"):
        wrap(torch, name, _unpinned)
    if "vllm.v1.worker.gpu_model_runner" in sys.modules:
        v1_sampling = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
        wrap(v1_sampling.TopKTopPSampler, "__init__", _sample_as_on_a_device)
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
