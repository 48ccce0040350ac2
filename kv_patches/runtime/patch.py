"""The declaration of a patch. Status, the log, the start-up check and the docs all come from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

from kv_patches.runtime.connectors import KnownConnector, declared
from kv_patches.runtime.engines import Engine
from kv_patches.runtime.faults import Side
from kv_patches.runtime.signs import ALWAYS, Sign


class ServerParallelism(Protocol):
    world_size: int
    pipeline_parallel_size: int
    decode_context_parallel_size: int
    distributed_executor_backend: object


class ServerRole(Protocol):
    is_kv_producer: bool
    is_kv_consumer: bool


class ServerConfig(Protocol):
    """The `VllmConfig` of a server that has a connector."""

    parallel_config: ServerParallelism
    kv_transfer_config: ServerRole


class Cure(str):
    """The link of an upstream pull request that cures a patch's fault, or a part of it.

    It has been merged, and the patch carries its rule. That makes the patch a backport.
    """


class OtherCure(Cure):
    """A cure that makes no patch a backport: it has not been merged, or the patch works in another way."""


@dataclass(frozen=True)
class Hook:
    """The part of a patch that lands when one engine module is imported."""

    module: str
    apply: Callable[[ModuleType], None]
    """Patches the module's classes in place. It imports no engine module that `module` does not."""
    seams: tuple[str, ...]
    """What it wraps, calls or reads, in the notation of `kv_patches.runtime.seams`."""
    when: Sign = ALWAYS
    """The builds on which it runs."""


@dataclass(frozen=True)
class Patch:
    name: str
    """`area.what-it-fixes`"""
    symptom: str
    """One line, in an operator's words."""
    upstream: tuple[str, ...]
    """Links to upstream's issues and pull requests. `make backport` recommends each that is a `Cure`."""
    engine: Engine
    offered: str
    """The releases that may get the patch, such as ">=0.18". A build of unknown release gets it too."""
    tested: tuple[str, ...]
    """The releases on which the matrix sees it fix its fault."""
    not_needed: Mapping[str, Sign]
    """Each reason for which a build does not have the fault, with its sign.

    A sign must not hold merely because code has moved: that is for the seams to catch, loudly.
    """
    hooks: tuple[Hook, ...] = ()
    """A declaration leaves this out. The catalogue has one for each row that names this patch."""
    messages: tuple[str, ...] = ()
    """The exact errors or log lines that the fault causes. A `Message` can say more about one."""
    unsupported: Mapping[str, Sign] = field(default_factory=dict)
    """Where a feature is not offered, and why. A feature never stops a server that does not use it."""
    fallback: tuple[Hook, ...] = ()
    """Hooks for a build on which it is unsupported, such as one that refuses the feature's flag."""
    needs: tuple[str, ...] = ()
    """The patches without whose rule this one is not safe.

    Their hooks land even if they are left out, unless the build does not need them or cannot have them.
    """
    brings: tuple[str, ...] = ()
    """Patches among `needs` that stock does not need, and whose rule this patch's own hooks turn on."""
    connector: str | None = None
    """The connector that it concerns, by its name in the engine's config. None for any, or for none."""
    other_connectors: tuple[str, ...] = ()
    """Further connectors, for a patch that concerns several but not all."""
    cause: str = ""
    """Why its messages come, in one sentence. `kv-patches explain` prints it."""
    side: Side = Side.SAME
    active_if: Callable[[ServerConfig], bool] | None = None
    """Whether it can act in a server that has built a connector. `kv_patches_active` asks."""
    observes: bool = False
    """Whether KV_PATCHES=observe has it. There it runs without its `needs`, and must change no outcome."""
    is_backport: bool = False
    """Whether it carries a fix that upstream has merged. The listing sets this."""

    @property
    def connectors(self) -> tuple[str, ...]:
        return (self.connector, *self.other_connectors) if self.connector else ()

    @property
    def known_connectors(self) -> list[KnownConnector]:
        return [known for name in self.connectors if (known := declared(name, self.engine))]

    @property
    def area(self) -> str:
        return self.name.partition(".")[0]


def own_class(module: ModuleType, name: str) -> Any:
    """The class that `module` defines, even if a plugin has rebound its name to a subclass."""
    bound = getattr(module, name)
    defined = (
        cls for cls in reversed(bound.__mro__) if (cls.__module__, cls.__name__) == (module.__name__, name)
    )
    return next(defined, bound)
