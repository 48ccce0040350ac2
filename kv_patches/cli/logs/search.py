"""One pass over a log for every message that a patch or a diagnosis declares."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from kv_patches.cli.logs import text
from kv_patches.cli.logs.diagnosis import Depth, Diagnosis
from kv_patches.cli.logs.origin import START_UP_MARKS, Facts, Origin
from kv_patches.cli.logs.outages import AFTERMATH
from kv_patches.cli.logs.peers import Peers
from kv_patches.cli.logs.text import CONTEXT_BYTES
from kv_patches.cli.logs.unknown import TransferError, TransferErrors
from kv_patches.runtime import Message, Patch, connectors
from kv_patches.runtime.connectors import KnownConnector
from kv_patches.runtime.engines import within

_TRACED_IN_A_CHUNK = 20
"""In a flood of one message, a chunk's later lines count as having the last traced one's origin."""
_NEAR_LINES = 100
"""How far a cause may be from the line that it explains. The ranks' tracebacks lie in between."""
_WORD = 8


@dataclass(frozen=True, eq=False)
class KnownLine:
    fault: Patch | Diagnosis
    message: Message
    needles: tuple[bytes, ...]
    """It can only be in a text that has all of these. The longest is first, as the quickest to rule out."""

    @classmethod
    def of(cls, fault: Patch | Diagnosis, declared: str) -> "KnownLine":
        message = declared if isinstance(declared, Message) else Message(declared)
        needles = {*message.encode().split(b"..."), message.within.encode()} - {b""}
        return cls(fault, message, tuple(sorted(needles, key=len, reverse=True)))

    @functools.cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """It takes the rest of the line too, so that a line matches once."""
        parts = (re.escape(part) for part in self.message.encode().split(b"...") if part)
        return re.compile(
            (rb"[^\r\n]{0,%d}?" % CONTEXT_BYTES).join(parts) + rb"[^\r\n]{0,%d}" % CONTEXT_BYTES
        )

    @property
    def connectors(self) -> list[KnownConnector]:
        names = [self.message.connector] if self.message.connector else self.fault.connectors
        return [known for name in names if (known := connectors.declared(name, self.fault.engine))]

    @property
    def cause(self) -> str:
        return self.message.cause or self.fault.cause or self.fault.symptom

    @property
    def depth(self) -> Depth | None:
        if isinstance(self.fault, Diagnosis):
            return self.fault.depth
        return Depth.AFTERMATH if self.message in AFTERMATH else None

    @property
    def is_fallback(self) -> bool:
        return isinstance(self.fault, Diagnosis) and self.fault.is_fallback

    @property
    def is_hint(self) -> bool:
        return isinstance(self.fault, Diagnosis) and self.fault.is_hint

    def fits(self, origin: Origin, facts: Facts) -> bool:
        releases = self.fault.releases if isinstance(self.fault, Diagnosis) else ""
        if facts.version and not within(facts.version, releases):
            return False
        if wanted := set(self.connectors):
            shown = facts.configured | facts.mentioned | origin.connectors
            return bool(wanted & facts.suspects(origin) & (shown if self.message.is_common else wanted))
        engine = self.fault.engine
        return engine in facts.engines if self.message.is_common else not facts.rules_out(engine)

    def explains(self, other: "KnownLine") -> bool:
        replaced = self.fault.replaces if isinstance(self.fault, Diagnosis) else None
        if isinstance(other.fault, Patch) and other.message == replaced:
            return True
        return self.depth is not None and other.depth is not None and self.depth > other.depth


@dataclass
class Finding:
    known: KnownLine
    line: int
    """The first."""
    text: str
    time: str | None
    last_line: int = 0
    last_time: str | None = None
    count: int = 0
    aftermath: list[Patch] = field(default_factory=list)
    """The patches for what the engine does after the failure that this finding explains."""

    def is_near(self, line: int) -> bool:
        return self.line - _NEAR_LINES <= line <= self.last_line + _NEAR_LINES


class Search:
    def __init__(self, faults: Iterable[Patch | Diagnosis]) -> None:
        declared = (KnownLine.of(fault, message) for fault in faults for message in fault.messages)
        self._known = sorted(declared, key=lambda known: known.is_fallback)
        needles = {part for known in self._known for part in (*known.needles, known.message.unless.encode())}
        self._sieve = Sieve(needles - {b""} | set(START_UP_MARKS))
        self._found: dict[tuple[KnownLine, Origin], Finding] = {}
        self._errors = TransferErrors()
        self._earlier = b""
        self._line = 1
        self.facts = Facts()
        self.peers = Peers()

    def feed(self, chunk: bytes) -> None:
        whole, fresh = self._earlier + chunk, len(self._earlier)
        has, before = self._sieve.over(whole), set(self._found)
        counted: list[re.Match[bytes]] = []
        for known in self._known:
            start, unless = 0, known.message.unless.encode()
            if unless and has(unless) and whole.rfind(unless) + len(unless) > fresh:
                start = whole.rfind(unless)
                self._found = {key: each for key, each in self._found.items() if key[0] is not known}
            if all(map(has, known.needles)):
                seen = functools.partial(_seen, known, fresh=fresh)
                matches = list(itertools.dropwhile(seen, known.pattern.finditer(whole, start)))
                if known.is_fallback:
                    taken = set(map(re.Match.end, counted))
                    matches = [each for each in matches if each.end() not in taken]
                counted += self._collect(known, matches, fresh)
        self.peers.note(counted)
        self._errors.feed(whole, fresh, self._line)
        # Reading facts is slow, and they come with the start-up or beside a fault.
        if not fresh or self._found.keys() - before or any(map(has, START_UP_MARKS)):
            self.facts.read(whole)
        self._line += chunk.count(b"\n")
        self._earlier = whole[-CONTEXT_BYTES:]

    def _collect(self, known: KnownLine, matches: list[re.Match[bytes]], fresh: int) -> list[re.Match[bytes]]:
        """Adds the matches to their findings, and returns those that count."""
        counted: list[re.Match[bytes]] = []
        latest: dict[Origin, re.Match[bytes]] = {}
        traced = len(matches) if known.message.within else _TRACED_IN_A_CHUNK
        for number, match in enumerate(matches[:traced], 1):
            context = match.string[max(0, match.start() - CONTEXT_BYTES) : match.start()]
            cut = max(context.rfind(b"\n"), context.rfind(b"\r")) + 1
            origin = Origin.of(context[:cut], context[cut:] + match[0])
            if known.message.within.encode() not in origin.text:
                continue
            if (known, origin) not in self._found:
                shown, time = text.shown(context[cut:], match[0]), text.time_of(context[cut:])
                self._found[known, origin] = Finding(known, self._line_of(match, fresh), shown, time)
            alike = matches[number - 1 :] if number == traced else [match]
            self._found[known, origin].count += len(alike)
            latest[origin] = alike[-1]
            counted += alike
        for origin, match in latest.items():
            finding = self._found[known, origin]
            finding.last_line = self._line_of(match, fresh)
            finding.last_time = text.time_of(text.line_of(match))
        return counted

    def _line_of(self, match: re.Match[bytes], fresh: int) -> int:
        return self._line + match.string.count(b"\n", fresh, match.start())

    def findings(self) -> list[Finding]:
        """One for each message, in the order of the log, less those that another explains."""
        found = self._fitting()
        explained = {each.known: causes for each in found if (causes := _causes(each, found))}
        for known, causes in explained.items():
            if isinstance(known.fault, Patch) and known.depth is Depth.AFTERMATH:
                for cause in causes:
                    cause.aftermath.append(known.fault)
        shown = [each for each in found if each.known not in explained]
        is_healthy = self.facts.release and all(each.known.is_hint for each in shown)
        return [] if is_healthy else shown

    def unknown(self) -> list[TransferError]:
        patterns = [each.known.pattern for each in self._fitting()]
        return [error for error in self._errors if not any(each.search(error.evidence) for each in patterns)]

    def _fitting(self) -> list[Finding]:
        merged: dict[KnownLine, Finding] = {}
        for (known, origin), each in sorted(self._found.items(), key=lambda item: item[1].line):
            if known.fits(origin, self.facts):
                first = merged.setdefault(known, replace(each, count=0, aftermath=[]))
                first.count += each.count
                if each.last_line > first.last_line:
                    first.last_line, first.last_time = each.last_line, each.last_time
        return list(merged.values())


def _causes(finding: Finding, found: list[Finding]) -> list[Finding]:
    """The findings that explain this one. None do unless both its first line and its last have a cause."""
    deeper = [each for each in found if each.known.explains(finding.known)]
    first, last = (
        [each for each in deeper if each.is_near(line)] for line in (finding.line, finding.last_line)
    )
    return first + last if first and last else []


def _seen(known: KnownLine, match: re.Match[bytes], fresh: int) -> bool:
    """Whether the message was whole in the text that is kept from the last chunk."""
    return match.start() < fresh and known.pattern.match(match.string, match.start(), fresh) is not None


class Sieve:
    """Finds which of many strings are in a text, in a time that hardly depends on their number.

    The text is cut into 8-byte words. Wherever a string lies, it covers whole words in one of eight ways,
    so it is searched for only if all the words of one way are there.
    """

    def __init__(self, needles: Iterable[bytes]) -> None:
        self._ways = {needle: [set(_words(needle[skip:])) for skip in range(_WORD)] for needle in needles}
        self._words = {word for ways in self._ways.values() for way in ways for word in way}

    def over(self, whole: bytes) -> Callable[[bytes], bool]:
        """Returns the test for whether one of the strings is in `whole`."""
        words = self._words.intersection(_words(whole))
        return functools.cache(
            lambda needle: any(map(words.issuperset, self._ways[needle])) and needle in whole
        )


def _words(data: bytes) -> Iterator[int]:
    return iter(memoryview(data)[: len(data) - len(data) % _WORD].cast("Q"))
