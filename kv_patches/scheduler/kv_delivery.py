"""Symptom: a prefill server under memory pressure answers 200, and the decode server waits for ever.

Cause: the producer preempts a request whose last step is in flight, and frees its blocks. The stale
token then finishes the request, which hands off blocks that it no longer has.

Rules:
1. When the connector `requires_kv_delivery`, stale output is dropped and computed again.
2. A connector requires it if it has the producer role. Best-effort caches do not. `MultiConnector`
   does if any child does. A connector's own value wins, and one that cannot say counts as False.
3. A connector that sends during the forward pass has delivered by the time that its output is stale, and
   would send again to a peer that has moved on. It does not require it, nor does a `MultiConnector` with it.
"""

from collections.abc import Callable
from typing import Any

from kv_patches.engine.traits import sends_in_forward_pass


def is_required(connector: object) -> bool:
    return bool(getattr(connector, "requires_kv_delivery", False))


class _Default:
    """Like a property, but a connector may assign its own value over it."""

    def __init__(self, compute: Callable[[object], bool]) -> None:
        self._compute = compute

    def __get__(self, connector: object, owner: type | None = None) -> "_Default | bool":
        if connector is None:
            return self
        return self._compute(connector) and not sends_in_forward_pass(connector)


def _has_producer_role(connector: object) -> bool:
    # A third-party connector may never call the base class's __init__.
    config = getattr(connector, "_kv_transfer_config", None)
    return config is not None and bool(config.is_kv_producer)


def _any_child_requires_it(connector: object) -> bool:
    return any(map(is_required, vars(connector)["_connectors"]))


_DEFAULTS = {
    "KVConnectorBase_V1": _Default(_has_producer_role),
    "MultiConnector": _Default(_any_child_requires_it),
}


def declare(connector_class: Any) -> None:
    """Gives vLLM's base class and `MultiConnector` their defaults. Any other class is a best-effort cache."""
    connector_class.requires_kv_delivery = _DEFAULTS.get(connector_class.__name__, False)
