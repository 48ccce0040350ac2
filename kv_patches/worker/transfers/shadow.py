"""A wrapper that lasts for one call of the scheduler, so that quiet steps do not pay for it."""

from collections.abc import Callable
from functools import partial
from typing import Any


class Shadow:
    """Within the `with` block, `target.method(*args)` calls `wrapper(inner, *args)`."""

    def __init__(self, target: Any, method: str, wrapper: Callable[..., Any]) -> None:
        self._target, self._method, self._wrapper = target, method, wrapper

    def __enter__(self) -> None:
        own = vars(self._target)
        self._before = own.get(self._method)
        own[self._method] = partial(self._wrapper, getattr(self._target, self._method))

    def __exit__(self, *error: object) -> None:
        if self._before is None:
            del vars(self._target)[self._method]
        else:
            vars(self._target)[self._method] = self._before
