"""Which patches can act in this server, for `kv_patches_active` and the log.

A patch is applied as soon as its module is imported, which engines do for code that they never run.
It is active:
1. if it declares connectors or `active_if`: once the server has built such a connector, in such a config;
2. otherwise, as soon as it is applied;
3. and in any case once it has called `mark`.
"""

from collections.abc import Sequence

from kv_patches.runtime.board import BOARD
from kv_patches.runtime.connectors import KnownConnector
from kv_patches.runtime.log import logger
from kv_patches.runtime.patch import Patch, ServerConfig

OBSERVING: set[str] = set()
"""The patches that are selected only to watch. Such a patch refuses any setting that would make it act."""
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
    """The name of the number on the board that is above zero while the patch is active."""
    return f"{name} is active"


def mark(name: str) -> None:
    if _waiting.pop(name, None):
        BOARD.add(key(name))


def among(names: Sequence[str]) -> list[str]:
    """Those that are in place, and active, in some process of this server."""
    totals = BOARD.totals([*names, *map(key, names)])
    return [name for name in names if totals[name] and totals[key(name)]]


def watch(patches: Sequence[Patch]) -> None:
    _waiting.update({patch.name: patch for patch in patches})
    for patch in patches:
        if not (patch.connectors or patch.active_if):
            mark(patch.name)


def on_use(used: set[KnownConnector | None], configs: Sequence[ServerConfig]) -> None:
    for patch in list(_waiting.values()):
        if (not patch.connectors or used.intersection(patch.known_connectors)) and _fits(patch, configs):
            mark(patch.name)


def _fits(patch: Patch, configs: Sequence[ServerConfig]) -> bool:
    try:
        return patch.active_if is None or any(map(patch.active_if, configs))
    except AttributeError as error:
        logger.warning(
            "kv-patches: %s counts as active, since the config is unfamiliar: %s", patch.name, error
        )
        return True
