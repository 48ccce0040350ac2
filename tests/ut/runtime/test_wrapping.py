import functools
import inspect
from types import ModuleType

import pytest

from kv_patches.runtime import state_of, wrap


def vendors_class():
    class Scheduler:
        def free(self, request, reason=None, *, urgent=False):
            return request, reason, urgent

    return Scheduler


def on_class():
    cls = vendors_class()
    return cls(), wrap(cls, "free", lambda free, scheduler, request: free(request.upper()))


def on_instance():
    scheduler = vendors_class()()
    return scheduler, wrap(scheduler, "free", lambda free, request: free(request.upper()))


def on_module():
    module = ModuleType("engine")
    module.free = lambda request, reason=None, *, urgent=False: (request, reason, urgent)
    wrapper = functools.partial(lambda change, free, request: free(change(request)), str.upper)
    return module, wrap(module, "free", wrapper)


each_target = pytest.mark.parametrize("make", [on_class, on_instance, on_module])


@each_target
def test_a_wrapper_passes_on_the_arguments_that_it_does_not_know(make):
    target, _ = make()
    assert target.free("a") == target.free(request="a") == ("A", None, False)
    assert target.free("a", "done", urgent=True) == ("A", "done", True)
    assert target.free(reason="done", request="a") == ("A", "done", False)


@each_target
def test_a_wrapped_function_keeps_its_signature(make):
    assert list(inspect.signature(make()[0].free).parameters) == ["request", "reason", "urgent"]


@each_target
def test_a_with_block_takes_the_wrapper_off(make):
    target, wrapped = make()
    with wrapped:
        assert target.free("a")[0] == "A"
    assert target.free("a")[0] == "a"


def test_a_wrapper_on_an_instance_reaches_what_its_class_gets_later():
    scheduler, _ = on_instance()
    type(scheduler).free = lambda self, request: request * 2
    assert scheduler.free("a") == "AA"


def test_an_object_has_one_state_of_each_kind():
    def seen(owner):
        return [owner]

    first, second = vendors_class()(), vendors_class()()
    assert state_of(first, seen) is state_of(first, seen)
    assert state_of(second, seen) == [second]
