"""Facts that a build's code or version shows. They combine with `&`, `|` and `~`."""

from collections.abc import Callable
from dataclasses import dataclass

from kv_patches.runtime.build import Build
from kv_patches.runtime.engines import Engine, within
from kv_patches.runtime.source import identifiers


@dataclass(frozen=True)
class Sign:
    holds: Callable[[Build], bool]
    """It must depend on the build alone, since a server's other processes reuse the answer."""
    about: tuple[str, ...] = ()
    """The engine's addresses and names that it looks for."""

    def __and__(self, other: "Sign") -> "Sign":
        return Sign(lambda build: self.holds(build) and other.holds(build), self.about + other.about)

    def __or__(self, other: "Sign") -> "Sign":
        return Sign(lambda build: self.holds(build) or other.holds(build), self.about + other.about)

    def __invert__(self) -> "Sign":
        return Sign(lambda build: not self.holds(build), self.about)


ALWAYS = Sign(lambda build: True)


def defines(address: str) -> Sign:
    """The module, or "module:Name.member", exists."""
    if ":" not in address:
        return Sign(lambda build: build.source.exists(address))
    return Sign(lambda build: build.source.find(address) is not None, (address,))


def mentions(address: str, identifier: str) -> Sign:
    """The code at `address` exists and uses `identifier`."""

    def holds(build: Build) -> bool:
        node = build.source.find(address)
        return node is not None and identifier in identifiers(node)

    return Sign(holds, (address, identifier))


def installed(engine: Engine) -> Sign:
    return Sign(lambda build: engine in build.versions)


def release(engine: Engine, specifier: str) -> Sign:
    """The engine's version is known and within `specifier`. For what the code cannot show."""

    def holds(build: Build) -> bool:
        version = build.release(engine)
        return version is not None and within(version, specifier)

    return Sign(holds)
