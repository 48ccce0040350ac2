"""An adapter lists what the package does to the engine's objects as rows, and this file lands them.

    WORKER = Target("vllm.some.module:Worker")
    ROWS = (
        WORKER.wrap("start_load_kv(metadata)", expiry.use_own_clock, LEASES, uses=("_reqs_to_send",)),
        WORKER.each("get_finished()", Reads.finish, LEASES, PEERS, rule=Reads),
    )

A row's address is its seam, and `uses` has the other engine names that its rule touches. It lands once,
if any of its patches is applied and `when` holds. The rules on one method share one wrapper, which runs
them from the top row down: the first row is outermost, and the last one calls the engine.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from types import ModuleType
from typing import Any

from kv_patches.runtime.patch import Hook, Patch, own_class
from kv_patches.runtime.seams import Seam
from kv_patches.runtime.signs import ALWAYS, Sign
from kv_patches.runtime.wrapping import AnyCallable, add_rule, given, state_of

Place = tuple[int, int]
"""The number of a row's adapter, and its number in that adapter."""


class Effect(Enum):
    WRAP = "wraps"
    EACH = "wraps on each object"
    BUILT = "sets up each object"
    IMPORTED = "changes at import"
    USES = "uses"


@dataclass(frozen=True)
class Target:
    """An engine's class, as "module:Class", or one of its modules."""

    address: str
    when: Sign = ALWAYS
    """The builds that have it there."""
    after: str = ""
    """The module whose import lands its rows, if that is not its own. It must import the target's."""
    inside: "tuple[Target, Callable[[Any], Iterable[object]]] | None" = None
    """For objects that count as built when another is: that one's class, and how to find them in it.

    A `rule` or a `built` callback then gets the other object as its second argument.
    """
    is_foreign: bool = False
    """It is inside an engine's object but is not the engine's, so `address` only describes it."""
    within_init: tuple[str, ...] = ()
    """For a class whose `__init__` may be running when the rows land: a method that it has yet to call, and
    the function of its module that it calls last."""

    def wrap(
        self,
        seam: str,
        rule: AnyCallable,
        *patches: Patch | str,
        uses: Sequence[str] = (),
        when: Sign = ALWAYS,
    ) -> "Row":
        """Wraps a method on the class, with `rule(inner, instance, ...)`, or a function of the module."""
        return Row(Effect.WRAP, self, seam, rule, _names(patches), tuple(uses), when)

    def each(
        self,
        seam: str,
        method: AnyCallable,
        *patches: Patch | str,
        rule: AnyCallable | None = None,
        only_if: Callable[[Any], object] | None = None,
        uses: Sequence[str] = (),
        when: Sign = ALWAYS,
    ) -> "Row":
        """Wraps a method on each object that has been built and passes `only_if`, outside any subclass's.

        With `rule`, `method` is a method of `state_of(instance, rule)` and gets `(inner, ...)`. An object
        whose state is None is left alone. Without `rule`, `method` gets `(inner, instance, ...)`.
        """
        return Row(Effect.EACH, self, seam, method, _names(patches), tuple(uses), when, rule, only_if)

    def built(
        self, callback: AnyCallable, *patches: Patch | str, uses: Sequence[str] = (), when: Sign = ALWAYS
    ) -> "Row":
        """Calls `callback(instance)` when the class's `__init__` has returned."""
        return Row(Effect.BUILT, self, "", callback, _names(patches), tuple(uses), when)

    def imported(
        self, callback: AnyCallable, *patches: Patch | str, uses: Sequence[str] = (), when: Sign = ALWAYS
    ) -> "Row":
        """Calls `callback` once with the class or the module, for a change that is not a wrapper."""
        return Row(Effect.IMPORTED, self, "", callback, _names(patches), tuple(uses), when)

    def used(self, *patches: Patch | str, uses: Sequence[str], when: Sign = ALWAYS) -> "Row":
        """Changes nothing, and declares names that several rules of these patches touch."""
        return Row(Effect.USES, self, "", None, _names(patches), tuple(uses), when)

    def seam(self, text: str) -> str:
        """`text` with this address before each of its alternatives that names no module."""
        start = self.address + ("." if ":" in self.address else ":")
        return " | ".join(each if ":" in each else start + each for each in map(str.strip, text.split("|")))

    @property
    def outermost(self) -> "Target":
        return self.inside[0].outermost if self.inside else self

    @property
    def builds(self) -> Sign:
        return self.when & self.inside[0].builds if self.inside else self.when

    def resolve(self, imported: ModuleType) -> Any:
        name, _, class_name = self.address.partition(":")
        module = sys.modules[name] if self.after else imported
        return own_class(module, class_name) if class_name else module

    def objects_in(self, built: object) -> Iterator[tuple[object, ...]]:
        """Each of its objects in a new object of the outermost class, with the one that it was found in."""
        if self.inside is None:
            yield (built,)
            return
        owners, find = self.inside
        for owner, *_ in owners.objects_in(built):
            yield from ((each, owner) for each in find(owner))


@dataclass(frozen=True)
class Row:
    kind: Effect
    target: Target
    seam: str
    """The wrapped method. Of "old(a) | new(a, b)", the first that the object has is wrapped."""
    function: AnyCallable | None
    patches: tuple[str, ...]
    uses: tuple[str, ...]
    when: Sign
    rule: AnyCallable | None = None
    only_if: Callable[[Any], object] | None = None

    @property
    def methods(self) -> list[str]:
        return [each.path for each in Seam.alternatives(self.seam, "") if each.path]

    @property
    def identity(self) -> tuple[object, ...]:
        """Rows with the same identity do the same thing, although several adapters may list them."""
        return self.target.address, self.target.inside, *self.methods, self.function, self.rule

    def hook(self, place: Place) -> Hook:
        target, outermost = self.target, self.target.outermost
        own = filter(None, (self.seam, *self.uses))
        seams = [target.seam(each) for each in own if ":" in each or not target.is_foreign]
        if self.kind in (Effect.EACH, Effect.BUILT):
            seams.append(outermost.seam("__init__(...)"))
            if outermost.within_init:
                method, last = outermost.within_init
                seams += [outermost.seam(method), f"{outermost.address.partition(':')[0]}:{last}"]
        module = outermost.after or outermost.address.partition(":")[0]
        return Hook(module, functools.partial(self._land, place), tuple(seams), target.builds & self.when)

    def _land(self, place: Place, module: ModuleType) -> None:
        if self.function is None:
            return
        owner = self.target.outermost.resolve(module)
        key = (owner, self.identity)
        if key in _landed:
            return
        if self.kind is Effect.IMPORTED:
            self.function(owner)
        elif self.kind is Effect.WRAP:
            self._add(owner, self.function, place)
        else:
            waiting = _when_built(owner, *self.target.outermost.within_init)
            waiting.append((place, self))
            waiting.sort(key=lambda each: each[0])
        _landed.add(key)

    def _add(self, target: object, rule: AnyCallable, place: Place) -> None:
        name = next((name for name in self.methods if hasattr(target, name)), self.methods[0])
        adapter, number = place
        add_rule(target, name, rule, (-adapter, number))

    def _set_up(self, place: Place, instance: object, *owner: object) -> None:
        assert self.function
        if self.kind is Effect.BUILT:
            self.function(instance, *owner)
        elif self.only_if and not self.only_if(instance):
            return
        elif self.rule is None:
            self._add(instance, given(instance, self.function), place)
        elif (state := state_of(instance, self.rule, *owner)) is not None:
            self._add(instance, getattr(state, self.function.__name__), place)


_landed: set[object] = set()


@functools.cache
def _when_built(cls: type, method: str = "", last: str = "") -> list[tuple[Place, Row]]:
    """The rows that wait for objects of this class. The first call puts the one hook on its `__init__`."""
    rows: list[tuple[Place, Row]] = []
    unhooked: list[object] = []
    """An object whose `__init__` began before there was a hook."""

    def set_up(instance: object) -> None:
        for place, row in rows:
            for found in row.target.objects_in(instance):
                row._set_up(place, *found)

    def build(init: Callable[[], None], instance: object) -> None:
        if method:
            state_of(instance, _is_hooked, True)
        init()
        set_up(instance)

    def note(inner: Callable[[], object], instance: object) -> object:
        if not state_of(instance, _is_hooked):
            unhooked.append(instance)
        return inner()

    def finish(inner: Callable[[], object]) -> object:
        while unhooked:
            set_up(unhooked.pop())
        return inner()

    add_rule(cls, "__init__", build, (-sys.maxsize, 0))
    if method:
        add_rule(cls, method, note, (-sys.maxsize, 0))
        add_rule(sys.modules[cls.__module__], last, finish, (-sys.maxsize, 0))
    return rows


def _is_hooked(instance: object, is_so: bool = False) -> bool:
    """For `state_of`."""
    return is_so


def _names(patches: Iterable[Patch | str]) -> tuple[str, ...]:
    return tuple(each if isinstance(each, str) else each.name for each in patches)


def with_rows(patches: Sequence[Patch], adapters: Sequence[Sequence[Row]]) -> tuple[Patch, ...]:
    """The patches, each with a hook for every row that names it.

    A row that several adapters list takes its first place, so that the order of the rules does not depend
    on which patch lands it.
    """
    hooks: dict[str, list[Hook]] = {patch.name: [] for patch in patches}
    places: dict[object, Place] = {}
    for adapter, rows in enumerate(adapters):
        for number, row in enumerate(rows):
            hook = row.hook(places.setdefault(row.identity, (adapter, number)))
            for name in row.patches:
                hooks[name].append(hook)
    return tuple(replace(patch, hooks=tuple(hooks[patch.name])) for patch in patches)
