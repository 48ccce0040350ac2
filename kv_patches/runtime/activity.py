"""Which patches can act in this server, for `kv_patches_active`.

A patch is applied as soon as its module is imported, which engines do for code that they never run.
It is active:
1. if it declares connectors or `active_if`: once the server has built such a connector, in such a config;
2. otherwise, as soon as it is applied;
3. and in any case once it has called `mark`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import wrapt

from kv_patches.runtime import connectors
from kv_patches.runtime.board import BOARD
from kv_patches.runtime.log import logger
from kv_patches.runtime.patch import Patch, ServerConfig
from kv_patches.runtime.wrapping import wrap

_FACTORIES = {
    "vllm.distributed.kv_transfer.kv_connector.factory": "KVConnectorFactory",
    "vllm_omni.distributed.omni_connectors.factory": "OmniConnectorFactory",
}
_METHODS = ("create_connector", "create_connector_v1")

_waiting: dict[str, Patch] = {}


def when_marked(config: ServerConfig) -> bool:
    """The `active_if` of a patch that decides by itself, and calls `mark`."""
    return False


def has_pipeline(config: ServerConfig) -> bool:
    return config.parallel_config.pipeline_parallel_size > 1


def has_ranks(config: ServerConfig) -> bool:
    return config.parallel_config.world_size > 1


def is_consumer(config: ServerConfig) -> bool:
    return config.kv_transfer_config.is_kv_consumer


def key(name: str) -> str:
    """The patch's name on the board, where it is above zero if the patch is active."""
    return f"{name} is active"


def mark(name: str) -> None:
    if _waiting.pop(name, None):
        BOARD.add(key(name))


def watch(patches: Sequence[Patch]) -> None:
    _waiting.update({patch.name: patch for patch in patches})
    for patch in patches:
        if not (patch.connectors or patch.active_if):
            mark(patch.name)
    if any(patch.active_if is not when_marked for patch in _waiting.values()):
        for module in _FACTORIES:
            wrapt.register_post_import_hook(_follow_factory, module)


def _follow_factory(module: ModuleType) -> None:
    # A gauge is no reason to refuse a build, so these names are not seams.
    factory = vars(module).get(_FACTORIES[module.__name__])
    for name in _METHODS:
        if hasattr(factory, name):
            wrap(factory, name, _create)


def _create(create: Callable[..., object], factory: type, *args: object, **kwargs: object) -> object:
    connector = create(*args, **kwargs)
    in_use = {connectors.owning(cls.__module__) for each in _family(connector) for cls in type(each).__mro__}
    # vllm-omni's factory is given no config of the server.
    configs = [each for each in (*args, *kwargs.values()) if hasattr(each, "parallel_config")]
    for patch in list(_waiting.values()):
        wanted = {connectors.declared(name, patch.engine) for name in patch.connectors} - {None}
        if (not wanted or wanted & in_use) and _fits(patch, configs):
            mark(patch.name)
    return connector


def _family(connector: object) -> Iterator[object]:
    """With the children of a MultiConnector."""
    yield connector
    with contextlib.suppress(KeyError, TypeError):
        for child in vars(connector)["_connectors"]:
            yield from _family(child)


def _fits(patch: Patch, configs: Sequence[object]) -> bool:
    try:
        return patch.active_if is None or any(map(patch.active_if, configs))  # type: ignore[arg-type]
    except AttributeError as error:
        logger.warning(
            "kv-patches: %s counts as active, since the config is unfamiliar: %s", patch.name, error
        )
        return True
