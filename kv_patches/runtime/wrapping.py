"""The one way to wrap an engine's function, and the one way to keep state on an engine's object.

A wrapper names the arguments that it uses, in the engine's order and with the engine's names. Any
others, such as one that a vendor's build has added, go past it to the function that it wraps.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import wrapt

Owner = TypeVar("Owner")
State = TypeVar("State")
Function = Callable[..., Any]

_STATES = "_kv_patches"


class Wrapped:
    """As a context manager, it takes the wrapper off again at the end of the block."""

    def __init__(self, target: object, name: str) -> None:
        self._target, self._name, self._before = target, name, vars(target).get(name)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        if self._before is None:
            delattr(self._target, self._name)
        else:
            setattr(self._target, self._name, self._before)


def wrap(target: object, name: str, wrapper: Function) -> Wrapped:
    """From now on, `target.name(*args)` calls `wrapper(inner, *args)`.

    If `target` is a class, the instance comes too: `wrapper(inner, instance, *args)`. A wrapper on an
    instance is outermost, whatever its class or a subclass does then or later.
    """
    wrapped = Wrapped(target, name)
    if isinstance(target, type):
        wrapt.wrap_function_wrapper(target, name, with_arguments(wrapper))
    elif isinstance(target, ModuleType):
        call = _passing_on(wrapper, leading=1)
        wrapt.wrap_function_wrapper(target, name, lambda inner, _, args, kwargs: call(inner, *args, **kwargs))
    else:
        outer = functools.partial(_passing_on(wrapper, leading=1), _current(target, name))
        vars(outer)["__wrapped__"] = getattr(target, name)  # For those who ask for its signature.
        setattr(target, name, outer)
    return wrapped


def with_arguments(wrapper: Function) -> Function:
    """Makes `wrapper(inner, instance, *args)` a wrapper in wrapt's form, as `wrap` does for a class."""
    call = _passing_on(wrapper, leading=2)

    @functools.wraps(wrapper)
    def from_wrapt(*given: Any) -> Any:
        *leading, args, kwargs = given
        # A decorated method gets its own `self` first.
        return (call if len(leading) == 2 else wrapper)(*leading, *args, **kwargs)

    return from_wrapt


def state_of(owner: Owner, kind: Callable[[Owner], State]) -> State:
    """The one `kind(owner)` of `owner`, made at the first call. Not for an object that the engine pickles."""
    states = vars(owner).get(_STATES) or vars(owner).setdefault(_STATES, {})
    # If two threads get here at once, both are given the same one.
    return states[kind] if kind in states else states.setdefault(kind, kind(owner))


def _current(instance: object, name: str) -> Function:
    current = getattr(instance, name)
    if name in vars(instance) or not inspect.ismethod(current) or current.__self__ is not instance:
        return current
    cls = type(instance)
    # Looked up on each call: vllm-ascend wraps methods of a class after the instance is built.
    return lambda *args, **kwargs: getattr(cls, name)(instance, *args, **kwargs)


def _passing_on(wrapper: Function, leading: int) -> Function:
    """`wrapper`, made to take any arguments. Its first `leading` ones are not the engine's."""
    function, bound = (
        (wrapper.func, len(wrapper.args)) if isinstance(wrapper, functools.partial) else (wrapper, 0)
    )
    bound += inspect.ismethod(function)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return wrapper
    any_positional, any_keyword = code.co_flags & inspect.CO_VARARGS, code.co_flags & inspect.CO_VARKEYWORDS
    if any_positional and any_keyword:
        return wrapper
    count = None if any_positional else code.co_argcount - bound - 1
    names = frozenset(code.co_varnames[bound + leading : code.co_argcount + code.co_kwonlyargcount])

    def call(inner: Function, /, *args: Any, **kwargs: Any) -> Any:
        more = () if count is None else args[count:]
        unknown = {} if any_keyword or not kwargs else {n: kwargs.pop(n) for n in kwargs.keys() - names}
        if not (more or unknown):
            return wrapper(inner, *args, **kwargs)
        return wrapper(lambda *own, **named: inner(*own, *more, **unknown | named), *args[:count], **kwargs)

    return call
