"""An adapter's rows on a toy engine."""

import itertools
import sys
import types

import pytest

from kv_patches.runtime import VLLM, Patch, Target, state_of, wrap
from kv_patches.runtime.rows import with_rows

ENGINE = """
class Half:
    def ask(self):
        return ["half"]

class Worker:
    def __init__(self, role="consumer"):
        self.role, self.half = role, Half()

    def step(self, batch, vendor=None):
        return [batch, vendor]

def connect(address):
    return [address]
"""
WORKER, MODULE = Target("toy:Worker"), Target("toy")


@pytest.fixture
def toy(monkeypatch):
    module = types.ModuleType("toy")
    exec(ENGINE, vars(module))
    monkeypatch.setitem(sys.modules, "toy", module)
    return module


def patches(*adapters, order="abc"):
    return with_rows([Patch(name, "", (), VLLM, "", (), {}) for name in order], adapters)


def land(toy, *adapters, order="abc", only="abc"):
    for patch in patches(*adapters, order=order):
        for hook in patch.hooks if patch.name in only else ():
            hook.apply(toy)


def saying(word):
    return lambda inner, worker, batch: [word, *inner(batch)]


def depth(function):
    return 1 + depth(function.__wrapped__) if hasattr(function, "__wrapped__") else 0


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
@pytest.mark.parametrize("row", [WORKER.wrap, WORKER.each], ids=["class", "instance"])
def test_rules_run_from_the_top_row_down_in_one_wrapper_whatever_the_catalogues_order(toy, row, order):
    land(toy, [row("step(batch)", saying(name), name) for name in "bac"], order=order)
    worker = toy.Worker()
    assert worker.step(1) == ["b", "a", "c", 1, None]
    assert depth(worker.step) == 1


@pytest.mark.parametrize("row", [WORKER.wrap, WORKER.each], ids=["class", "instance"])
def test_an_argument_that_no_rule_names_reaches_the_engine(toy, row):
    by_name = lambda inner, worker, batch: inner(batch=batch + 1)  # noqa: E731
    land(
        toy, [row("step(batch)", rule, "a") for rule in (by_name, lambda inner, worker: inner(), saying("x"))]
    )
    assert toy.Worker().step(1, "v") == toy.Worker().step(batch=1, vendor="v") == ["x", 2, "v"]


def test_a_later_adapters_rule_runs_outside_an_earlier_ones(toy):
    land(toy, [WORKER.wrap("step", saying("low"), "b")], [WORKER.wrap("step", saying("high"), "a")])
    assert toy.Worker().step(1)[:2] == ["high", "low"]


def test_a_row_lands_once_and_only_with_one_of_its_patches(toy):
    shared = saying("shared")
    rows = [WORKER.wrap("step", shared, "a", "b"), WORKER.wrap("step", shared, "a")]
    land(toy, [*rows, WORKER.wrap("step", saying("off"), "c")], only="ab")
    assert toy.Worker().step(1) == ["shared", 1, None]


def test_another_plugins_wrapper_stays_in_the_path(toy):
    rows = [WORKER.wrap("step", saying(name), name) for name in "ab"]
    land(toy, rows, only="a")
    wrap(toy.Worker, "step", saying("theirs"))
    land(toy, rows, only="b")
    assert toy.Worker().step(1)[:3] == ["b", "theirs", "a"]


def test_a_wrapper_for_one_call_comes_off_and_leaves_the_rules(toy):
    land(toy, [WORKER.each("step", saying(name), name) for name in "ab"])
    worker = toy.Worker()
    with wrap(worker, "step", lambda inner: ["once", *inner()]):
        assert worker.step(1)[:3] == ["once", "a", "b"]
    assert worker.step(1)[:2] == ["a", "b"]


def test_a_function_of_a_module_takes_rules_too(toy):
    land(toy, [MODULE.wrap("old | connect(address)", lambda inner, address: [*inner("x"), 1], "a")])
    assert toy.connect("y") == ["x", 1]


class Counter:
    def __init__(self, instance, owner=None):
        self.calls, self.owner = 0, owner

    def count(self, inner):
        self.calls += 1
        return inner()


def test_each_object_gets_a_state_of_its_own_unless_it_cannot_have_the_fault(toy):
    is_consumer = lambda worker: worker.role == "consumer"  # noqa: E731
    seen = []
    rows = [WORKER.each("step", Counter.count, "a", rule=Counter, only_if=is_consumer)]
    land(toy, [*rows, WORKER.built(seen.append, "b"), WORKER.each("step", Counter.count, "c", rule=print)])
    workers = [toy.Worker(), toy.Worker(), toy.Worker(role="producer")]
    assert [each.step(1) for each in (*workers, workers[0])] == [[1, None]] * 4
    assert [state_of(each, Counter).calls for each in workers] == [2, 1, 0]
    assert (seen, depth(workers[2].step), depth(toy.Worker.__init__)) == (workers, 0, 1)


def test_an_object_inside_another_is_set_up_with_it(toy):
    half = Target("toy:Half", inside=(WORKER, lambda worker: [worker.half]))
    land(toy, [half.each("ask()", Counter.count, "a", rule=Counter)])
    worker = toy.Worker()
    assert worker.half.ask() == ["half"]
    assert vars(state_of(worker.half, Counter)) == {"calls": 1, "owner": worker}


def test_a_rows_address_is_its_seam():
    half = Target("other:Half", inside=(WORKER, list))
    [hook] = patches([half.each("ask() | ask2()", print, "a", uses=("size", "third:Thing"))])[0].hooks
    assert hook.module == "toy"
    assert hook.seams == (
        "other:Half.ask() | other:Half.ask2()",
        "other:Half.size",
        "third:Thing",
        "toy:Worker.__init__(...)",
    )


def test_an_object_whose_init_lands_the_rows_is_set_up_once_like_any_later_one(monkeypatch):
    module, seen = types.ModuleType("spawned"), []
    source = """
def last(): ...
class Core:
    def __init__(self, load_plugins):
        load_plugins()
        self.middle()
        self.is_whole = True
        last()
    def middle(self): ...
"""
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, "spawned", module)
    row = Target("spawned:Core", within_init=("middle", "last")).built(
        lambda core: seen.append(core.is_whole)
    )
    for _ in range(2):
        module.Core(lambda: row.hook((0, 0)).apply(module))
    assert seen == [True, True]
