"""The objects that the shared rules wrap, as found from a connector's class.

Every row on a connector is an `each` row, so that it shares one wrapper with those of `MultiConnector`.
"""

import functools
from collections.abc import Iterable
from operator import attrgetter

from kv_patches.engine import addresses, children
from kv_patches.engine.protocols import Scheduler
from kv_patches.engine.targets import SCHEDULER
from kv_patches.runtime import Target


def instances_in(outer: object, connector: Target) -> list[object]:
    """The connectors of that class: `outer` itself, or its children if it is a `MultiConnector`."""
    return [leaf for leaf in children.leaf_connectors(outer) if children.is_instance(leaf, connector.address)]


@functools.cache
def in_scheduler(connector: Target) -> Target:
    """A scheduler's connectors of that class. A `rule` or a `built` callback gets the scheduler too."""
    inside = SCHEDULER, lambda scheduler: instances_in(scheduler.connector, connector)
    return Target(connector.address, connector.when, inside=inside)


@functools.cache
def around(connector: Target) -> Target:
    """The connector that a scheduler calls, if it is of that class or has such a child."""
    inside = (
        SCHEDULER,
        lambda scheduler: [scheduler.connector][: len(instances_in(scheduler.connector, connector))],
    )
    return Target(addresses.CONNECTOR, connector.when, inside=inside)


def half_of(connector: Target, address: str, path: str) -> Target:
    """The object of the class `address` that each of those connectors has at `path`, unless that is None."""

    def find(scheduler: Scheduler) -> Iterable[object]:
        halves = map(attrgetter(path), instances_in(scheduler.connector, connector))
        return (each for each in halves if each is not None)

    return Target(address, connector.when, inside=(SCHEDULER, find))
