"""The engines as they are installed: their versions and their source."""

import importlib.metadata
import importlib.util
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from kv_patches.runtime.engines import ENGINES, Engine
from kv_patches.runtime.source import Source

UNKNOWN_VERSION = "unknown"


def version_of(distribution: str = "kv-patches") -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return UNKNOWN_VERSION


@dataclass(frozen=True)
class Build:
    versions: dict[Engine, str]
    source: Source

    @classmethod
    def installed(cls) -> "Build":
        versions, roots = {}, {}
        for engine in ENGINES:
            spec = importlib.util.find_spec(engine.package)
            # A bare folder of that name in the working directory has a spec, but no origin.
            if spec is None or spec.origin is None:
                continue
            roots[engine.package] = Path(spec.origin).parent
            versions[engine] = version_of(engine.distribution)
        return cls(versions, Source(roots))

    def release(self, engine: Engine) -> Version | None:
        """The engine's version, or None where it says nothing about the code."""
        try:
            version = Version(self.versions.get(engine, UNKNOWN_VERSION))
        except InvalidVersion:
            return None
        # A clone without tags is built as 0.1.devN, and a source archive as 0.0.0.
        return version if version.release >= (0, 2) else None

    def is_newer_than_the_matrix(self, engine: Engine) -> bool:
        version = self.release(engine)
        return version is not None and Version(version.public) > max(map(Version, engine.releases))

    def describe(self, engine: Engine) -> str:
        return f"{engine.distribution} {self.versions[engine]}"
