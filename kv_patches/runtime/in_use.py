"""Which connectors a server uses. The engines import many that they do not use, so an import shows nothing.

vLLM builds its connectors at start-up, through one factory. vllm-omni builds some at their first transfer
and swallows the errors, so there a connector counts as used once the config has named it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kv_patches.runtime import connectors, seams
from kv_patches.runtime.build import Build
from kv_patches.runtime.connectors import KnownConnector
from kv_patches.runtime.engines import OMNI, VLLM
from kv_patches.runtime.wrapping import Inner

LISTENERS: list[Callable[[set[KnownConnector | None], Sequence[Any]], None]] = []
"""Each is called with the connectors in use, and the `VllmConfig` that they were built with, if any."""

FACTORY = "vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory"
OMNI_SPEC = "vllm_omni.distributed.omni_connectors.utils.config:ConnectorSpec"


def is_visible(connector: KnownConnector, build: Build) -> bool:
    """Whether the listeners would hear that a server of this build uses the connector."""
    seam = f"{OMNI_SPEC}.name" if connector.engine is OMNI else f"{FACTORY}.create_connector(...)"
    return seams.drift(seam, "", build.source) is None


def note_connector(inner: Inner[object], factory: type, *args: object, **kwargs: object) -> object:
    connector = inner(*args, **kwargs)
    configs = [each for each in (*args, *kwargs.values()) if hasattr(each, "parallel_config")]
    for listener in LISTENERS:
        listener(set(_kinds(connector)), configs)
    return connector


def note_spec(spec: Any) -> None:
    for listener in LISTENERS:
        listener({connectors.declared(spec.name, OMNI)}, ())


def _kinds(connector: Any) -> Iterator[KnownConnector | None]:
    """The known connectors that this one is or contains. Its config names one whose module has moved."""
    yield from (connectors.owning(cls.__module__) for cls in type(connector).__mro__)
    with contextlib.suppress(AttributeError):
        yield connectors.declared(connector._kv_transfer_config.kv_connector, VLLM)
    for child in connectors.children_of(connector):
        yield from _kinds(child)
