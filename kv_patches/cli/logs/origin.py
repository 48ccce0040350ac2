"""Which connector and engine wrote a line. Several of them log the same words for different faults.

The line's own traceback decides, then the name of the file that logged it, and then the config that the
server logged at start-up. Where a log shows none of these, no connector is ruled out.
"""

import functools
import re
from dataclasses import dataclass, field

from packaging.version import Version

from kv_patches.runtime import connectors
from kv_patches.runtime.connectors import CONNECTORS, KnownConnector
from kv_patches.runtime.engines import ASCEND, ENGINES, OMNI, VLLM, Engine

START_UP_MARKS = (
    b"Initializing a V1 LLM engine",
    b"non-default args: ",
    b"Creating v1 connector",
    b"Created connector",
    b"kv-patches: on; version",
    b"kv-patches: applied ",
    b"kv-patches: can act in this server: ",
)
"""Text around these is worth giving to `Facts.read`."""

_LOGGER = re.compile(rb"(\w+)\.py:\d+\]")
_FRAME = re.compile(rb'(File "([^"]+)\.py", line \d+, in [\w<>]+)')
_LINES_TO_LAST_FRAME = 8
_FRAMES = 6


@dataclass(frozen=True)
class Origin:
    connectors: frozenset[KnownConnector]
    """Those whose code the line may have come from. Empty if it shows none."""
    text: bytes = field(compare=False)
    """The line, and the last frames of its traceback."""

    @classmethod
    def of(cls, earlier: bytes, line: bytes) -> "Origin":
        # Other processes write in between. One record's lines all name the same place in the code.
        logger = _LOGGER.search(line)
        lines = [each for each in earlier.splitlines() if each and (not logger or logger[0] in each)]
        in_traceback = any(map(_FRAME.search, lines[-_LINES_TO_LAST_FRAME:]))
        traceback = b"\n".join(lines).rpartition(b"Traceback (most recent call last)")[2]
        frames = _FRAME.findall(traceback)[-_FRAMES:] if in_traceback else []
        owners = frozenset(owner for _, path in frames if (owner := _owner_of(path)))
        if logger and not owners:
            owners = _with_file(logger[1].decode())
        return cls(owners, b" ".join([line, *(frame for frame, _ in frames)]))


@functools.lru_cache(maxsize=1024)
def _owner_of(path: bytes) -> KnownConnector | None:
    parts = path.decode(errors="replace").split("/")[-12:]
    owners = (connectors.owning(".".join(parts[start:])) for start in range(len(parts)))
    return next(filter(None, owners), None)


@functools.lru_cache(maxsize=1024)
def _with_file(name: str) -> frozenset[KnownConnector]:
    return frozenset(each for each in CONNECTORS if re.fullmatch(each.files, name))


@dataclass
class Facts:
    """What a log shows of its server."""

    release: str | None = None
    """vLLM's. A log that has it has the start-up, and so shows every plugin."""
    engines: set[Engine] = field(default_factory=set)
    configured: set[KnownConnector] = field(default_factory=set)
    mentioned: set[KnownConnector] = field(default_factory=set)
    has_package: bool = False
    """Whether kv-patches has logged any line."""
    selection: str | None = None
    """The value of KV_PATCHES. Version 0.1.0 did not log it."""
    applied: set[str] = field(default_factory=set)
    """From the line that lists them, or from a line for each, which version 0.1.0 and the debug level log."""
    lists_patches: bool = False

    def read(self, text: bytes) -> None:
        def found(pattern: bytes) -> set[str]:
            return {each.decode() for each in re.findall(pattern, text)}

        self.release = max(found(rb"LLM engine \(v([\w.+-]{1,60})\)"), default=self.release)
        self.applied |= found(rb"kv-patches: applied ([a-z]{1,20}\.[a-z0-9-]{1,60}) ")
        for listed in found(rb"kv-patches: can act in this server: ([ -~]{1,5000})"):
            self.applied.update(re.findall(r"[a-z]+\.[a-z0-9-]+", listed))
            self.lists_patches = True
        self.lists_patches |= bool(found(rb"kv-patches: on; version [^;]{1,60}; this build needs"))
        self.has_package |= b"kv-patches: " in text
        selections = found(rb"kv-patches: on; version [^;]{1,60}; KV_PATCHES=([\w.,; -]{1,2000})")
        self.selection = max(selections, default=self.selection)
        self.engines |= {each for each in ENGINES if each.package.encode() in text}
        names = found(rb"""kv_connector['"]?[=:] ?['"](\w+)""")
        classes = found(rb"connector with name: (\w+)")
        # Several of vllm-ascend's classes have this name too, so there only the config tells which it is.
        names |= classes - {"MooncakeConnector"} if ASCEND in self.engines else classes
        self.configured |= {known for name in names if (known := connectors.declared(name, VLLM))}
        self.mentioned |= {each for each in CONNECTORS if each.name.encode() in text}
        self.mentioned.update(connectors.called("nixl") if b"NIXL" in text or b"nixlUcx" in text else ())

    @property
    def version(self) -> Version | None:
        """The release that the build is or leads to. A build without git tags calls itself 0.1."""
        numbers = re.match(r"[0-9]+\.[0-9]+\.[0-9]+(\.[0-9]+)?", self.release or "")
        return Version(numbers[0]) if numbers else None

    def rules_out(self, engine: Engine) -> bool:
        return self.release is not None and engine is not VLLM and engine not in self.engines

    def suspects(self, origin: Origin) -> set[KnownConnector]:
        """The connectors that the line can be about."""
        if not origin.connectors:
            possible = {each for each in CONNECTORS if not self.rules_out(each.engine)}
            # vllm-omni's are not in the config, and a MultiConnector alone does not show its children.
            if all(each.name == "MultiConnector" for each in self.configured):
                return possible
            return self.configured | {each for each in possible if each.engine is OMNI}
        own = set(origin.connectors)
        own = {each for each in own if not self.rules_out(each.engine)} or own
        return own & self.configured or own
