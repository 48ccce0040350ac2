"""Which child of a `MultiConnector` may end which transfer, as one rank sees it.

With each step the scheduler tells the ranks which requests it has admitted or finished. A finish
reaches them only with the next step, so a child can report before its rank knows how many children save.

1. A save report waits until the rank knows of its request's finish. If that does not come within the
   steps that can be in flight, the report was not about the save.
2. From then on each saving child's report passes once, and no other child's does.
3. A load report passes only from a child that was asked to load the request asynchronously. A request
   that is admitted again before its load has ended still awaits that report.
4. A request is forgotten when it has finished and no child owes a report, or when the scheduler
   no longer waits for it. Reports about a forgotten request pass, for the scheduler to judge.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Admitted(NamedTuple):
    request_id: str
    loaders: frozenset[int]
    """The children that load it asynchronously."""


class Finished(NamedTuple):
    request_id: str
    savers: frozenset[int]


class StillAwaited(NamedTuple):
    """Every request that the scheduler still waits for. Some ranks take no part in a transfer."""

    request_ids: frozenset[str]


Update = Admitted | Finished | StillAwaited
_KINDS = {kind.__name__: kind for kind in (Admitted, Finished, StillAwaited)}


def to_plain(update: Update) -> tuple[Any, ...]:
    """The update in builtin types, since a worker that lacks the package must be able to read the step."""
    return type(update).__name__, *update


def from_plain(plain: tuple[Any, ...]) -> Update:
    return _KINDS[plain[0]](*plain[1:])


@dataclass
class _Expected:
    loaders: frozenset[int] = frozenset()
    loading: bool = False
    savers: set[int] | None = None
    """The children that still owe a report. None until the request has finished."""


class ExpectedReports:
    def __init__(self, depth: int) -> None:
        """`depth` is how many steps can be in flight."""
        self._depth = depth
        self._step = 0
        self._by_request: dict[str, _Expected] = {}
        self._early: dict[int, dict[str, int]] = {}
        """By child and request: the step of a save report that waits."""

    def __len__(self) -> int:
        return len(self._by_request)

    def still_awaited(self) -> StillAwaited:
        return StillAwaited(frozenset(self._by_request))

    def begin_step(self, updates: Iterable[Update]) -> None:
        self._step += 1
        for each in updates:
            if isinstance(each, Admitted):
                before = self._by_request.get(each.request_id, _Expected())
                loaders = each.loaders | before.loaders if before.loading else each.loaders
                self._by_request[each.request_id] = _Expected(loaders, loading=bool(loaders))
            elif isinstance(each, Finished):
                self._by_request.setdefault(each.request_id, _Expected()).savers = set(each.savers)
                self._forget_if_done(each.request_id)
            else:
                for request_id in self._by_request.keys() - each.request_ids:
                    del self._by_request[request_id]

    def settle(self, saved: Iterable[str], loaded: Iterable[str]) -> None:
        """Notes in the scheduler's own copy that these transfers have ended, for all children and ranks."""
        for request_id in self._by_request.keys() & loaded:
            self._by_request[request_id].loading = False
            self._forget_if_done(request_id)
        for request_id in self._by_request.keys() & saved:
            if savers := self._by_request[request_id].savers:
                savers.clear()
                self._forget_if_done(request_id)

    def saves(self, child: int, reported: Iterable[str]) -> set[str]:
        """The save reports of `child` that pass now."""
        passing, waiting = set(), {}
        for request_id, step in (self._early.get(child, {}) | dict.fromkeys(reported, self._step)).items():
            expected = self._by_request.get(request_id)
            if expected is not None and expected.savers is not None:
                if child in expected.savers:
                    expected.savers.remove(child)
                    passing.add(request_id)
                    self._forget_if_done(request_id)
            elif self._step - step < self._depth:
                waiting[request_id] = step
            elif expected is None:
                passing.add(request_id)
        self._early[child] = waiting
        return passing

    def loads(self, child: int, reported: Iterable[str]) -> set[str]:
        """The load reports of `child` that pass."""
        passing = set()
        for request_id in reported:
            expected = self._by_request.get(request_id)
            if expected is None:
                passing.add(request_id)
            elif child in expected.loaders:
                expected.loading = False
                passing.add(request_id)
                self._forget_if_done(request_id)
        return passing

    def _forget_if_done(self, request_id: str) -> None:
        expected = self._by_request[request_id]
        if expected.savers == set() and not expected.loading:
            del self._by_request[request_id]
