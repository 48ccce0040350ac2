"""The one way to wrap an engine's function, and the one way to keep state on an engine's object.

A wrapper names the arguments that it uses, in the engine's order and with the engine's names. Any
others, such as one that a vendor's build has added, go past it to the function that it wraps.

Neither calls `vars` on an instance. That gives it a dictionary, which slows every use of its attributes.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import wrapt

Kept = TypeVar("Kept")
AnyCallable = Callable[..., Any]
Inner = Callable[..., Kept]
"""What a wrapper calls: the next rule, or the engine's function. `Inner[bool]` returns a bool."""

_ANY_NUMBER = sys.maxsize
_STATES = "_kv_patches"
_RULES = "_self_kv_patches"  # wrapt keeps a name with this start on the wrapper itself.
_FIRST_STATE = threading.RLock()


class Wrapped:
    """A wrapper that is in place. As a context manager, it takes the wrapper off when the `with` ends.

    One that has been wrapped in turn stays where it is and only passes calls on, until it is outermost.
    """

    def __init__(self, target: object, name: str) -> None:
        self.is_on = True
        self._target, self._name, self._before = target, name, _own(target, name)

    def install(self, outer: object) -> None:
        self._outer = outer
        setattr(self._target, self._name, outer)

    def restore(self) -> None:
        if self._before is None:
            delattr(self._target, self._name)
        else:
            setattr(self._target, self._name, self._before)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.is_on = False
        _ended[id(self._outer)] = self
        while outermost := _ended.pop(id(_own(self._target, self._name)), None):
            # The function and this object refer to each other. Some `with` statements run in every
            # step, and would otherwise leave that cycle to the garbage collector each time.
            del outermost._outer
            outermost.restore()


_ended: dict[int, Wrapped] = {}


def _own(target: object, name: str) -> object:
    """The function that is set on `target` itself. None if `target` only gets it from its class."""
    if isinstance(target, type):
        return vars(target).get(name)
    found = getattr(target, name, None)
    return found if found is getattr(target, name, None) else None


def wrap(target: object, name: str, wrapper: AnyCallable) -> Wrapped:
    """From now on, `target.name(*args)` calls `wrapper(inner, *args)`.

    If `target` is a class, the instance comes too: `wrapper(inner, instance, *args)`. A wrapper on an
    instance is outermost, whatever its class or a subclass does then or later. It refers to the instance,
    which only the cycle collector can free while the wrapper is on.
    """
    wrapped = Wrapped(target, name)
    if isinstance(target, type):
        wrapped.install(_on_class(target, name, wrapper, wrapped))
    elif isinstance(target, ModuleType):
        wrapped.install(_on_module(target, name, wrapper, wrapped))
    else:
        wrapped.install(_on_instance(target, name, wrapper, wrapped))
    return wrapped


def add_rule(target: object, name: str, rule: AnyCallable, order: tuple[int, int]) -> None:
    """Wraps for good. The rules on one method share a wrapper, and the lowest `order` is outermost.

    If something else has wrapped or replaced the method since the last rule, this one goes outside that.
    """
    current = _own(target, name)
    earlier, rules = getattr(current, _RULES, (None, []))
    if earlier and earlier._outer is current:
        earlier.restore()
    else:
        rules = []
    rules = sorted([*rules, (order, rule)], key=lambda each: each[0])
    wrapped = wrap(target, name, _in_order([each for _, each in rules], own=isinstance(target, type)))
    setattr(wrapped._outer, _RULES, (wrapped, rules))


def _in_order(rules: list[AnyCallable], own: int) -> AnyCallable:
    if len(rules) == 1:
        return rules[0]
    first, *others = (_passing_on(rule, own)[1] for rule in rules)
    others.reverse()

    def run(inner: AnyCallable, /, *args: Any, **kwargs: Any) -> Any:
        for rule in others:
            inner = _NextRule(rule, inner, *args[:own])
        return first(inner, *args, **kwargs)

    return run


class _NextRule(functools.partial[Any]):
    """A rule together with its own `inner`."""

    __slots__ = ()


def given(instance: object, rule: AnyCallable) -> AnyCallable:
    """A rule that is written for a class, `rule(inner, instance, ...)`, as a rule for that one instance."""
    passing_on = _passing_on(rule, 1)[1]
    return lambda inner, /, *args, **kwargs: passing_on(inner, instance, *args, **kwargs)


class Forwarder:
    """Stands for an object that cannot be wrapped, since it is compiled or others share it.

    What is set or wrapped on this one stays here. Every other attribute is the object's.
    """

    def __init__(self, target: object) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


class _States(dict[object, Any]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickles as an empty dict, since the process that reads it may not have the package."""
        return dict, ()


def state_of(owner: object, kind: Callable[..., Kept], *more: object) -> Kept:
    """The one `kind(owner, *more)` of `owner`, made at the first call. A pickle or deep copy leaves it out.

    `kind` is the key, so it is a class or a named function. Two threads that get here at once may each
    make one, and are both given the same.
    """
    states = getattr(owner, _STATES, None)
    if type(states) is not _States:
        with _FIRST_STATE:
            if type(states := getattr(owner, _STATES, None)) is not _States:
                object.__setattr__(owner, _STATES, states := _States())
    kept: Kept = states[kind] if kind in states else states.setdefault(kind, kind(owner, *more))
    return kept


def _on_class(cls: type, name: str, wrapper: AnyCallable, wrapped: Wrapped) -> object:
    _, _, original = wrapt.resolve_path(cls, name)
    is_inherited = name not in vars(cls) and isinstance(original, FunctionType)
    most, passing_on = _passing_on(wrapper, 1)

    def outer(inner: AnyCallable, instance: Any, args: Any, kwargs: Any) -> Any:
        if is_inherited and isinstance(instance, cls):
            # A base class may be wrapped later, and a subclass may put another base in between.
            inner = getattr(super(cls, instance), name)
        if not wrapped.is_on:
            return inner(*args, **kwargs)
        return (passing_on if kwargs or len(args) > most else wrapper)(inner, instance, *args, **kwargs)

    return wrapt.FunctionWrapper(original, outer)


def _on_module(module: ModuleType, name: str, wrapper: AnyCallable, wrapped: Wrapped) -> object:
    _, passing_on = _passing_on(wrapper, 0)

    def outer(inner: AnyCallable, _: object, args: Any, kwargs: Any) -> Any:
        return passing_on(inner, *args, **kwargs) if wrapped.is_on else inner(*args, **kwargs)

    return wrapt.FunctionWrapper(getattr(module, name), outer)


def _on_instance(instance: object, name: str, wrapper: AnyCallable, wrapped: Wrapped) -> object:
    def outer(*args: Any, **kwargs: Any) -> Any:
        # Looked up on each call: vllm-ascend wraps methods of a class after the instance is built.
        inner = MethodType(getattr(type(instance), name), instance) if is_method else current
        if not wrapped.is_on:
            return inner(*args, **kwargs)
        return (passing_on if kwargs or len(args) > most else wrapper)(inner, *args, **kwargs)

    most, passing_on = _passing_on(wrapper, 0)
    current = getattr(instance, name)
    is_method = _own(instance, name) is None and inspect.ismethod(current) and current.__self__ is instance
    # Code that inspects the method still finds the original's name and signature.
    outer.__name__ = name
    vars(outer)["__wrapped__"] = current
    return outer


def _passing_on(wrapper: AnyCallable, own: int) -> tuple[int, AnyCallable]:
    """How many of the engine's arguments `wrapper` takes by position, and `wrapper` made to take any.

    It takes `inner` and `own` more before the engine's.
    """
    count, names = _taken_by(wrapper, 1 + own)

    def call(inner: AnyCallable, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) <= own + count:
            return wrapper(inner, *args)
        more = args[own + count :]
        unknown = {} if names is None or not kwargs else {n: kwargs.pop(n) for n in kwargs.keys() - names}
        if not (more or unknown):
            return wrapper(inner, *args, **kwargs)
        taken = len(args) - len(more)
        return wrapper(_with_the_rest(inner, taken - own, more, unknown), *args[:taken], **kwargs)

    return count, wrapper if count == _ANY_NUMBER and names is None else call


def _taken_by(wrapper: AnyCallable, leading: int) -> tuple[int, frozenset[str] | None]:
    """How many arguments it takes by position after `leading`, and which by name (None for any)."""
    function: Any = wrapper
    preset: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        function, leading, preset = function.func, leading + len(function.args), function.keywords
    if not inspect.isroutine(function):
        function = function.__call__
    leading += inspect.ismethod(function)
    # Read from the code object: `inspect.signature` is too slow for a wrapper that is put on at every step.
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return _ANY_NUMBER, None
    positional = code.co_varnames[leading : code.co_argcount]
    by_name = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    count = min((positional.index(name) for name in preset if name in positional), default=len(positional))
    return (
        _ANY_NUMBER if code.co_flags & inspect.CO_VARARGS else count,
        None
        if code.co_flags & inspect.CO_VARKEYWORDS
        else frozenset(positional + by_name).difference(preset),
    )


def _with_the_rest(
    inner: AnyCallable, taken: int, more: tuple[Any, ...], unknown: dict[str, Any]
) -> AnyCallable:
    """`inner`, with the caller's arguments that the wrapper did not take. The wrapper's own win."""

    def call(*args: Any, **kwargs: Any) -> Any:
        in_place = len(args) == taken and not kwargs if more else len(args) <= taken
        if in_place or len(names := _positional_names(inner)) < taken + len(more):
            return inner(*args, *more, **unknown | kwargs)
        rest = dict(zip(names[taken:], more, strict=False)) | unknown
        return inner(*args, **{name: rest[name] for name in rest if name not in names[: len(args)]} | kwargs)

    return call


def _positional_names(function: AnyCallable) -> list[str]:
    if isinstance(function, _NextRule):
        return _positional_names(function.args[0])
    if isinstance(function, wrapt.PartialCallableObjectProxy):
        # wrapt binds the instance so in `Class.method(instance)`. Up to 2.4 its signature still has `self`.
        return _positional_names(function.__wrapped__)[1:]
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Compiled code need not have a signature.
        return []
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
