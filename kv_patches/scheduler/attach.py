"""Puts wrappers on each scheduler *instance*.

vllm-ascend and vllm-omni derive schedulers that override a method without calling vLLM's, and
replace methods at any time. A wrapper on the instance is outermost whatever the class does.

A *part* is a class that is built with the scheduler and wraps some of its methods. A scheduler has
at most one of each, however many patches ask for it.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import wrapt

from kv_patches.runtime import Hook, own_class

MODULE = "vllm.v1.core.sched.scheduler"
SCHEDULER = f"{MODULE}:Scheduler"
REQUEST = "vllm.v1.request:Request"

Part = TypeVar("Part")


def attach(scheduler: Any, part: Callable[[Any], Part]) -> Part:
    """The scheduler's one `part`. Parts that are built later wrap those built earlier."""
    parts = vars(scheduler).setdefault("_kv_patches_parts", {})
    if part not in parts:
        parts[part] = part(scheduler)
    return parts[part]


def wrap(scheduler: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """From now on, `scheduler.method(*args)` calls `wrapper(inner, *args)`."""
    current = getattr(scheduler, method)
    cls = type(scheduler)

    def from_class(*args: Any, **kwargs: Any) -> Any:
        # Looked up on each call: vllm-ascend wraps class methods after the scheduler is built.
        return getattr(cls, method)(scheduler, *args, **kwargs)

    inner = from_class if inspect.ismethod(current) and method not in vars(scheduler) else current
    setattr(scheduler, method, functools.update_wrapper(functools.partial(wrapper, inner), current))


def on_every_scheduler(part: Callable[[Any], object], *seams: str) -> Hook:
    """The hook that attaches `part` to every scheduler that derives from vLLM's."""

    def built(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        attach(scheduler, part)

    def apply(module: ModuleType) -> None:
        wrapt.wrap_function_wrapper(own_class(module, "Scheduler"), "__init__", built)

    return Hook(MODULE, apply, tuple(dict.fromkeys(("Scheduler.__init__(...)", *seams))))
