"""The order of the rules on a method comes from the adapters alone. No engine is needed."""

import functools
from collections import defaultdict

import pytest

from kv_patches import listing
from kv_patches.runtime import rows
from kv_patches.runtime.engines import ENGINES
from kv_patches.runtime.rows import Effect, Row, Target


def rules_by_method(homes):
    """Lands every row of this catalogue on empty classes. Returns each method's rules, outermost first."""
    found = defaultdict(list)
    land, when_built = Row._land, rows._when_built

    def note(row, place):
        adapter, number = place
        for method in row.methods or ["(built)"]:
            found[row.target.address, method].append(((-adapter, number), row.function, row.rule))

    owner_at = functools.cache(lambda address: type("Owner", (), {}))
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(listing, "HOMES", homes)
        patched.setattr(rows, "_landed", set())
        patched.setattr(rows, "_when_built", lambda cls, *within_init: when_built(cls))
        patched.setattr(Target, "resolve", lambda target, module: owner_at(target.address))
        patched.setattr(Target, "objects_in", lambda target, built: [(built,)])
        patched.setattr(Row, "_land", lambda row, *args: row.kind is Effect.IMPORTED or land(row, *args))
        patched.setattr(Row, "_add", lambda row, target, rule, place: note(row, place))
        patched.setattr(Row, "_set_up", lambda row, place, instance: note(row, place))
        for patch in listing.load(ENGINES):
            for hook in patch.hooks:
                hook.apply(None)
        all_rows = [row for adapter in listing.ADAPTERS for row in listing.rows_of(adapter)]
        for address in sorted({row.target.outermost.address for row in all_rows}):
            owner_at(address)()
    by_place = {method: sorted(rules, key=lambda rule: rule[0]) for method, rules in found.items()}
    return {method: [rule[1:] for rule in rules] for method, rules in by_place.items()}


def test_reversing_the_catalogue_changes_the_order_of_the_rules_on_no_method():
    forwards = rules_by_method(listing.HOMES)
    backwards = rules_by_method(dict(reversed(listing.HOMES.items())))
    assert sum(len(rules) > 1 for rules in forwards.values()) > 10
    assert [method for method in forwards | backwards if forwards.get(method) != backwards.get(method)] == []
