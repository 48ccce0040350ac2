"""Which connectors a server uses. The engines import many that they do not use, so an import shows nothing.

vLLM builds its connectors at start-up, through one factory. vllm-omni builds some at their first transfer
and swallows the errors, so there a connector counts as used once the config has named it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.runtime import connectors, seams
from kv_patches.runtime.build import Build
from kv_patches.runtime.connectors import KnownConnector
from kv_patches.runtime.engines import OMNI, VLLM
from kv_patches.runtime.wrapping import wrap

Listener = Callable[[set[KnownConnector | None], Sequence[Any]], None]
"""Is called with the connectors in use, and the `VllmConfig` that they were built with, if any."""

_FACTORY = "vllm.distributed.kv_transfer.kv_connector.factory"
_OMNI_CONFIG = "vllm_omni.distributed.omni_connectors.utils.config"
_SEAMS = {
    VLLM: (_FACTORY, "KVConnectorFactory.create_connector(...)"),
    OMNI: (_OMNI_CONFIG, "ConnectorSpec.name"),
}


def is_visible(connector: KnownConnector, build: Build) -> bool:
    """Whether `follow` would notice that a server of this build uses the connector."""
    module, seam = _SEAMS[OMNI if connector.engine is OMNI else VLLM]
    return seams.drift(seam, module, build.source) is None


def follow(listener: Listener) -> None:
    def create(inner: Callable[..., object], factory: type, *args: object, **kwargs: object) -> object:
        connector = inner(*args, **kwargs)
        configs = [each for each in (*args, *kwargs.values()) if hasattr(each, "parallel_config")]
        listener(set(_kinds(connector)), configs)
        return connector

    def name(inner: Callable[[], None], spec: Any) -> None:
        inner()
        listener({connectors.declared(spec.name, OMNI)}, ())

    def on(class_name: str, methods: Sequence[str], wrapper: Callable[..., object]) -> Callable[..., None]:
        def apply(module: ModuleType) -> None:
            cls = vars(module).get(class_name)
            for method in methods:
                if cls and hasattr(cls, method):
                    wrap(cls, method, wrapper)

        return apply

    creating = ("create_connector", "create_connector_v1")  # The second is vLLM 0.10's.
    wrapt.register_post_import_hook(on("KVConnectorFactory", creating, create), _FACTORY)
    wrapt.register_post_import_hook(on("ConnectorSpec", ("__init__",), name), _OMNI_CONFIG)


def _kinds(connector: Any) -> Iterator[KnownConnector | None]:
    """The known connectors that this one is or contains. Its config names one whose module has moved."""
    yield from (connectors.owning(cls.__module__) for cls in type(connector).__mro__)
    with contextlib.suppress(AttributeError):
        yield connectors.declared(connector._kv_transfer_config.kv_connector, VLLM)
    for child in connectors.children_of(connector):
        yield from _kinds(child)
