"""One pass over a log for every message that a patch or an unfixed fault declares."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from kv_patches.cli.logs import text
from kv_patches.cli.logs.origin import START_UP_MARKS, Facts, Origin
from kv_patches.runtime import Message, Patch, Unfixed, connectors
from kv_patches.runtime.connectors import KnownConnector
from kv_patches.runtime.selection import Catalogue

_CONTEXT_BYTES = 4096
"""How far a traceback is followed back, and how much text a message's `...` can stand for."""
_TRACED_IN_A_CHUNK = 20
"""In a flood of one message, a chunk's later lines count as having the last traced one's origin."""
_WORD = 8


@dataclass(frozen=True, eq=False)
class KnownLine:
    fault: Patch | Unfixed
    message: Message
    needles: tuple[bytes, ...]
    """It can only be in a text that has all of these. The longest is first, as the quickest to rule out."""
    pattern: re.Pattern[bytes]
    """It takes the rest of the line too, so that a line matches once."""

    @classmethod
    def of(cls, fault: Patch | Unfixed, declared: str) -> "KnownLine":
        message = declared if isinstance(declared, Message) else Message(declared)
        parts = tuple(part for part in message.encode().split(b"...") if part)
        pattern = (rb"[^\r\n]{0,%d}?" % _CONTEXT_BYTES).join(map(re.escape, parts))
        needles = tuple(sorted({*parts, message.within.encode()} - {b""}, key=len, reverse=True))
        return cls(fault, message, needles, re.compile(pattern + rb"[^\r\n]{0,%d}" % _CONTEXT_BYTES))

    @property
    def connectors(self) -> list[KnownConnector]:
        names = [self.message.connector] if self.message.connector else self.fault.connectors
        return [known for name in names if (known := connectors.declared(name, self.fault.engine))]

    @property
    def cause(self) -> str:
        return self.message.cause or self.fault.cause or self.fault.symptom

    def fits(self, origin: Origin, facts: Facts) -> bool:
        if wanted := set(self.connectors):
            shown = facts.configured | facts.mentioned | origin.connectors
            return bool(wanted & facts.suspects(origin) & (shown if self.message.is_common else wanted))
        engine = self.fault.engine
        return engine in facts.engines if self.message.is_common else not facts.rules_out(engine)


@dataclass
class Finding:
    known: KnownLine
    line: int
    """The first."""
    text: str
    count: int = 0


class Search:
    def __init__(self, catalogue: Catalogue) -> None:
        faults: tuple[Patch | Unfixed, ...] = (*catalogue.patches, *catalogue.unfixed)
        self._known = [KnownLine.of(fault, message) for fault in faults for message in fault.messages]
        needles = {part for known in self._known for part in (*known.needles, known.message.unless.encode())}
        self._sieve = Sieve(needles - {b""} | set(START_UP_MARKS))
        self._found: dict[tuple[KnownLine, Origin], Finding] = {}
        self._earlier = b""
        self._line = 1
        self.facts = Facts()

    def feed(self, chunk: bytes) -> None:
        whole, fresh = self._earlier + chunk, len(self._earlier)
        has, before = self._sieve.over(whole), set(self._found)
        for known in self._known:
            start, unless = 0, known.message.unless.encode()
            if unless and has(unless) and whole.rfind(unless) + len(unless) > fresh:
                start = whole.rfind(unless)
                self._found = {key: each for key, each in self._found.items() if key[0] is not known}
            if all(map(has, known.needles)):
                self._collect(known, whole, start, fresh)
        # Reading facts is slow, and they come with the start-up or beside a fault.
        if not fresh or self._found.keys() - before or any(map(has, START_UP_MARKS)):
            self.facts.read(whole)
        self._line += chunk.count(b"\n")
        self._earlier = whole[-_CONTEXT_BYTES:]

    def _collect(self, known: KnownLine, whole: bytes, start: int, fresh: int) -> None:
        finding, within = None, known.message.within.encode()
        matches = (match for match in known.pattern.finditer(whole, start) if not _seen(known, match, fresh))
        for number, match in enumerate(matches):
            if within or number < _TRACED_IN_A_CHUNK:
                context = whole[max(0, match.start() - _CONTEXT_BYTES) : match.start()]
                cut = max(context.rfind(b"\n"), context.rfind(b"\r")) + 1
                origin = Origin.of(context[:cut], context[cut:] + match[0])
                finding = self._found.get((known, origin)) if within in origin.text else None
                if finding is None and within in origin.text:
                    line = self._line + whole.count(b"\n", fresh, match.start())
                    finding = Finding(known, line, text.shown(context[cut:], match[0]))
                    self._found[known, origin] = finding
            if finding:
                finding.count += 1

    def findings(self) -> list[Finding]:
        """One for each message, in the order of the log."""
        first: dict[KnownLine, Finding] = {}
        for (known, origin), each in sorted(self._found.items(), key=lambda item: item[1].line):
            if known.fits(origin, self.facts):
                first.setdefault(known, Finding(known, each.line, each.text)).count += each.count
        return list(first.values())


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
