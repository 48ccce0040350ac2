"""The engines that can be patched, and the releases of each that the matrix runs."""

import functools
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version


@dataclass(frozen=True)
class Engine:
    distribution: str
    package: str
    releases: tuple[str, ...]

    def tested(self, specifier: str = "") -> tuple[str, ...]:
        """The matrix's releases within `specifier`, such as ">=0.18,<0.27"."""
        return _select(self.releases, specifier)


@functools.cache
def _select(releases: tuple[str, ...], specifier: str) -> tuple[str, ...]:
    return tuple(name for name in releases if within(Version(name), specifier))


def within(version: Version, specifier: str) -> bool:
    """Release candidates and branch builds count as the release that they lead to."""
    return Version(version.base_version) in SpecifierSet(specifier)


VLLM = Engine(
    "vllm",
    "vllm",
    (
        "0.10.0",
        "0.10.1.1",
        "0.18.0",
        "0.21.0",
        "0.23.0",
        "0.24.0",
        "0.25.1",
        "0.26.0",
        "0.27.1",
        "0.28.0",
        "0.30.0",
        "0.32.0",
        "0.35.0",
        "0.36.0",
    ),
)
ASCEND = Engine(
    "vllm-ascend",
    "vllm_ascend",
    ("0.18.0", "0.23.0.post1", "0.26.0rc1", "0.27.1rc1", "0.28.0rc1", "0.35.0rc1"),
)
OMNI = Engine("vllm-omni", "vllm_omni", ("0.18.0", "0.26.0", "0.28.0", "0.30.0", "0.32.0rc1"))
ENGINES = (VLLM, ASCEND, OMNI)
