"""Finds the connectors inside a `MultiConnector`, and tells a connector's kind without importing it."""

from kv_patches.engine.addresses import MULTI_CONNECTOR
from kv_patches.runtime import connectors

CHILDREN_SEAMS = (f"{MULTI_CONNECTOR}._connectors", f"{MULTI_CONNECTOR}._requests_to_connector")


def leaf_connectors(connector: object | None) -> list[object]:
    """The connector, or the children of a `MultiConnector`."""
    if connector is None:
        return []
    children = connectors.children_of(connector)
    return [leaf for child in children for leaf in leaf_connectors(child)] if children else [connector]


def loader_of(connector: object, request_id: str) -> object:
    """The connector, or the child of a `MultiConnector` that loads the request."""
    child = vars(connector).get("_requests_to_connector", {}).get(request_id)
    return connector if child is None else loader_of(vars(connector)["_connectors"][child], request_id)


def is_instance(connector: object, address: str) -> bool:
    """Like `isinstance`, for a class that is given as "module:Name" and so need not be imported."""
    return any(f"{cls.__module__}:{cls.__name__}" == address for cls in type(connector).__mro__)


def is_kind(connector: object, *prefixes: str) -> bool:
    """Whether a class of `connector` has a name with such a prefix. Its module varies with its maker."""
    return any(cls.__name__.startswith(prefixes) for cls in type(connector).__mro__)
