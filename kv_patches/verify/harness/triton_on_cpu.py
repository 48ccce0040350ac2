"""Runs the engine's own Triton kernels on CPU tensors, with NumPy in place of Triton's language.

The model runners keep their books in such kernels, which change with every release. Triton's own
interpreter runs them too, but far too slowly for thousands of schedules. This has the part of the
language that bookkeeping and sampling use.
"""

import ctypes
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import wrapt


class Values(np.ndarray[Any, Any]):
    """A scalar or a block of values. As in Triton, `a += b` makes a new one."""

    def to(self, dtype: Any, bitcast: bool = False) -> Any:
        return _cast(self, dtype, bitcast)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"):
    setattr(Values, f"__i{_name}__", getattr(np.ndarray, f"__{_name}__"))


def _block(value: Any, dtype: Any = None) -> Values:
    return np.asarray(value, dtype).view(Values)


class PointerType(NamedTuple):
    element_ty: Any


class Pointer:
    __array_ufunc__ = None  # So that `block + pointer` comes here.

    def __init__(self, memory: Any, offset: Any) -> None:
        self.memory, self.offset = memory, offset

    @classmethod
    def into(cls, tensor: torch.Tensor) -> "Pointer":
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        return cls(tensor.as_strided((length,), (1,), 0).numpy(), tensor.storage_offset())

    @classmethod
    def at(cls, address: Any, dtype: Any) -> "Pointer":
        """Nothing says where this memory ends."""
        start = int(np.min(address))
        memory = np.frombuffer(memoryview((ctypes.c_byte * 2**32).from_address(start)), dtype)
        return cls(memory, (np.asarray(address) - start).astype(np.int64) // memory.itemsize)

    @property
    def dtype(self) -> PointerType:
        return PointerType(self.memory.dtype)

    type = dtype

    def to(self, dtype: Any) -> Any:
        return _cast(self.memory.ctypes.data + self.offset * self.memory.itemsize, dtype)

    def __add__(self, offset: Any) -> "Pointer":
        return Pointer(self.memory, self.offset + np.asarray(offset, np.int64))

    __radd__ = __add__

    def __sub__(self, offset: Any) -> "Pointer":
        return self + -offset


def _cast(value: Any, dtype: Any, bitcast: bool = False) -> Any:
    if isinstance(dtype, PointerType):
        return value.to(dtype) if isinstance(value, Pointer) else Pointer.at(value, dtype.element_ty)
    return _block(np.asarray(value).view(dtype) if bitcast else np.asarray(value).astype(dtype))


def _alike(*values: Any) -> list[Any]:
    arrays = list(map(np.asarray, values))
    return arrays if len({each.shape for each in arrays}) == 1 else list(np.broadcast_arrays(*arrays))


def _load(pointer: Pointer, mask: Any = None, other: Any = 0, **hints: object) -> Values:
    if mask is None:
        return _block(pointer.memory[pointer.offset])
    offset, mask = _alike(pointer.offset, mask)
    values = np.full(offset.shape, other).astype(pointer.memory.dtype)
    values[mask] = pointer.memory[offset[mask]]
    return values.view(Values)


def _store(pointer: Pointer, value: Any, mask: Any = True, **hints: object) -> None:
    offset, value, mask = _alike(pointer.offset, value, mask)
    pointer.memory[offset[mask]] = value[mask]


def _atomic(operation: Any, pointer: Pointer, value: Any, mask: Any = True, **hints: object) -> None:
    offset, value, mask = _alike(pointer.offset, value, mask)
    operation.at(pointer.memory, offset[mask], value[mask].astype(pointer.memory.dtype))


def _random_bits(seed: Any, offset: Any) -> Any:
    """31 bits that depend on nothing but the seed and the offset, as Philox's do."""
    bits = np.asarray(seed).astype(np.uint64) * np.uint64(1_000_003) + np.asarray(offset).astype(np.uint64)
    for _ in range(3):
        bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return bits >> np.uint64(33)


def _max(values: Any, axis: int | None = None, return_indices: bool = False, **hints: object) -> Any:
    most = _block(np.asarray(values).max(axis))
    return (most, _block(np.asarray(values).argmax(axis))) if return_indices else most


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Values]:
    return lambda *args, propagate_nan=None, **kwargs: _block(function(*args, **kwargs))


class _WholeConstant(int):
    """Outside a kernel, a constant is read through `value`."""

    @property
    def value(self) -> int:
        return int(self)


class _Constant:
    def __new__(cls, value: Any) -> Any:
        return _WholeConstant(value) if type(value) is int else value


_launch: dict[str, tuple[int, ...]] = {}
_SAME_IN_NUMPY = "where minimum maximum sum min argmax cumsum exp log log1p abs reshape zeros zeros_like full"
_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_LANGUAGE = {
    **{name: _on_arrays(getattr(np, name)) for name in _SAME_IN_NUMPY.split()},
    **{name: np.dtype(name) for name in _TYPES.split()},
    "int1": np.dtype(bool),
    "constexpr": _Constant,
    "pointer_type": PointerType,
    "cast": _cast,
    "load": _load,
    "store": _store,
    "max": _max,
    "gather": _on_arrays(np.take_along_axis),
    "div_rn": _on_arrays(np.divide),
    "cdiv": lambda size, step: (size + step - 1) // step,
    "arange": lambda start, end: _block(np.arange(int(start), int(end), dtype=np.int32)),
    "range": lambda *bounds, **hints: map(_block, range(*bounds)),
    "static_range": range,
    "multiple_of": lambda value, _: value,
    "program_id": lambda axis: _block(_launch["program"][axis], np.int32),
    "num_programs": lambda axis: _block(_launch["grid"][axis], np.int32),
    "debug_barrier": lambda: None,
    "randint": lambda seed, offset: _block(_random_bits(seed, offset), np.int32),
    "randint4x": lambda seed, offset: [
        _block(_random_bits(seed + each, offset), np.int32) for each in range(4)
    ],
    "rand": lambda seed, offset: _block((_random_bits(seed, offset) // 256 + 0.5) / 2**23, np.float32),
    "atomic_add": functools.partial(_atomic, np.add),
    "atomic_or": functools.partial(_atomic, np.bitwise_or),
}


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.fn = function
        self.heuristics: dict[str, Callable[[dict[str, Any]], Any]] = {}

    @functools.cached_property
    def arg_names(self) -> list[str]:
        return list(inspect.signature(self.fn).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(self._run, grid)

    def _run(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(self.arg_names, args, strict=False), **kwargs)
        given |= {name: heuristic(given) for name, heuristic in self.heuristics.items()}
        arguments = {name: self._argument(name, given[name]) for name in self.arg_names if name in given}
        _launch["grid"] = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
        with np.errstate(all="ignore"):
            for program in itertools.product(*map(range, _launch["grid"])):
                _launch["program"] = program
                self.fn(**arguments)

    def _argument(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return Pointer.into(value)
        is_constant = self.fn.__annotations__.get(name) in (_Constant, "tl.constexpr")
        return _block(value) if isinstance(value, int | float | np.number) and not is_constant else value


def _jit(function: Callable[..., Any] | None = None, **options: object) -> Any:
    return Kernel(function) if function else Kernel


def _heuristics(values: dict[str, Any]) -> Callable[[Kernel], Kernel]:
    def decorate(kernel: Kernel) -> Kernel:
        kernel.heuristics.update(values)
        return kernel

    return decorate


def _overlay(module: ModuleType, names: Iterable[tuple[str, Any]]) -> ModuleType:
    """What is not overlaid is enough to import a kernel, and fails if the kernel is run."""
    overlay = ModuleType(module.__name__)
    vars(overlay).update(names, __getattr__=functools.partial(getattr, module))
    return overlay


def _take_over(triton_utils: Any) -> None:
    decorators = {
        "jit": _jit,
        "heuristics": _heuristics,
        "autotune": lambda *args, **kwargs: lambda kernel: kernel,
        "next_power_of_2": lambda number: 1 << (int(number) - 1).bit_length() if number else 0,
    }
    triton_utils.triton = _overlay(triton_utils.triton, decorators.items())
    for name in {"tl", "tldevice"} & vars(triton_utils).keys():
        setattr(triton_utils, name, _overlay(getattr(triton_utils, name), _LANGUAGE.items()))


@functools.cache
def install() -> None:
    """Call it before the engine imports a kernel."""
    wrapt.register_post_import_hook(_take_over, "vllm.triton_utils")
