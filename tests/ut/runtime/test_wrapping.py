import copy
import functools
import inspect
import pickle
from types import ModuleType, SimpleNamespace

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


class Rule:
    def __call__(self, free, request):
        return free(request.upper())


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        (lambda free, request: free(request=request.upper()), ("A", "done", True)),
        (lambda free, request: free(request, reason="ours"), ("a", "ours", True)),
        (lambda free, request: free(request, "ours"), ("a", "ours", True)),
        (lambda free, *args, urgent: free(*args, urgent=not urgent), ("a", "done", False)),
        (functools.partial(lambda free, request, tail: free(request + tail), tail="!"), ("a!", "done", True)),
        (Rule(), ("A", "done", True)),
    ],
    ids=["by name", "overrides by name", "overrides by position", "keyword only", "partial", "object"],
)
@pytest.mark.parametrize("below", [False, True], ids=["alone", "over a wrapper of the class"])
def test_the_rest_arrives_however_the_wrapper_is_written(wrapper, expected, below):
    scheduler = vendors_class()()
    if below:
        wrap(type(scheduler), "free", lambda free, _, request: free(request=request))
    wrap(scheduler, "free", wrapper)
    assert scheduler.free("a", "done", urgent=True) == expected
    assert scheduler.free("a", reason="done", urgent=True) == expected


def test_a_wrapper_on_an_inherited_method_hides_no_other_base_and_no_later_wrapper():
    base = vendors_class()

    class Async(base):
        pass

    class Recompute(base):
        def free(self, request):
            return super().free(request + " recompute")

    class Both(Async, Recompute):
        pass

    wrap(Async, "free", lambda free, _, request: free(request + " ours"))
    wrap(base, "free", lambda free, _, request: free(request + " later"))
    assert Both().free("a")[0] == Async.free(Both(), "a")[0] == "a ours recompute later"


@each_target
def test_the_end_of_a_block_keeps_a_wrapper_that_was_put_on_inside_it(make):
    target, wrapped = make()
    with wrapped:
        owner = type(target) if make is on_class else target
        wrap(owner, "free", lambda free, *args: free(args[-1] + "b"))
    assert target.free("a")[0] == "ab"


def test_blocks_that_overlap_leave_nothing_behind():
    scheduler, first = on_instance()
    second = wrap(scheduler, "free", lambda free, request: free(request + "b"))
    first.__exit__()
    second.__exit__()
    assert not vars(scheduler)


def test_state_stays_out_of_pickles_and_deep_copies():
    output = SimpleNamespace()
    state_of(output, lambda owner: Rule())
    assert b"kv_patches." not in pickle.dumps(output)
    for other in (pickle.loads(pickle.dumps(output)), copy.deepcopy(output)):
        assert state_of(other, id) == id(other)
        assert len(pickle.dumps(other)) == len(pickle.dumps(output))
