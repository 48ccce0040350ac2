"""The names that `status` and `verify` take: those of KV_PATCHES, and connectors'."""

import argparse
from collections.abc import Sequence

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime import OMNI, VLLM, Patch, connectors
from kv_patches.runtime.build import Build
from kv_patches.runtime.connectors import KnownConnector
from kv_patches.runtime.errors import StartupRefused
from kv_patches.runtime.selection import Selection, words


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="connectors such as nixl, patches or areas (default: all)"
    )


def select(names: Sequence[str], build: Build) -> Selection:
    """A connector stands for its own patches and those for any connector. A removal takes only its own."""
    given, plain = words(",".join(names)), []
    for word in given:
        called = connectors.called(word.removeprefix("-"))
        own = [patch for patch in CATALOGUE.patches if set(called) & set(connectors_of(patch))]
        if not called:
            plain.append(word)
        elif word.startswith("-"):
            plain += [f"-{patch.name}" for patch in own]
        else:
            patches = own + [patch for patch in CATALOGUE.patches if _is_shared(patch, called, build)]
            plain += [patch.name for patch in patches]
            plain += [f"-{patch.name}" for patch in patches if f"-{patch.area}" in given]
    try:
        return CATALOGUE.select(",".join(plain))
    except StartupRefused as error:
        known = ", ".join(dict.fromkeys(each.words[0] for each in connectors.CONNECTORS))
        raise StartupRefused(f"{error}\nThis command also takes a connector: {known}.") from None


def connectors_of(patch: Patch) -> list[KnownConnector]:
    return [known for name in patch.connectors if (known := connectors.declared(name, patch.engine))]


def _is_shared(patch: Patch, called: Sequence[KnownConnector], build: Build) -> bool:
    """vllm-omni's connectors join its stages, and do not pass through the scheduler's transfers."""
    engines = {each.engine for each in called}
    if engines != {OMNI}:
        engines = {VLLM, *build.versions}
    return not patch.connectors and patch.engine in engines
