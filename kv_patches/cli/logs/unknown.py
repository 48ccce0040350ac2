"""Keeps a log's errors that concern KV transfer, so that those which nothing explains can be shown."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from kv_patches.cli.logs import text
from kv_patches.cli.logs.origin import Origin

MOST_KEPT = 200
_READ_IN_A_CHUNK = 200
"""Of the lines with each mark, so that a flood of errors does not slow the search."""
_MARKS = (b"ERROR", b"Error", b".cpp:", b"kv-patches: ")

_LOGGER = re.compile(rb"\.py:\d+\] ?|^\([^)]{0,60}pid=\d+[^)]{0,40}\) ")
_ERROR = re.compile(rb"\bERROR\b|\bE\d{4,8} \d\d:|\bWARNING\b.*kv-patches: ")
_EXCEPTION = re.compile(rb"(?:^|[ \"])[\w.]{1,80}(?:Error|Exception)(?::|$)")
_INSIDE_A_TRACEBACK = re.compile(rb"^\s|^$|Traceback \(most|File \"|During handling|The above exc")
_SAYS_NOTHING = re.compile(
    rb"Dumping (?:input|scheduler)|EngineDeadError|Worker failed with error"  # These follow any crash.
    rb"|Local segment descriptor not found"  # Mooncake logs this on healthy servers.
)
_TRANSFER = re.compile(
    rb"nixl|\bucx|mooncake|lmcache|kv[ _-]?(?:transfer|connector|load)|kv-patches: |_connector\.py"
    rb"|transfer (?:kv|engine)|(?:transport|transfer_\w+|rdma_\w+|worker_pool|client\w*)\.cpp",
    re.IGNORECASE,
)
_VARIABLE = re.compile(rb"[\w-]*\d[\w-]*")


@dataclass(frozen=True)
class TransferError:
    line: int
    text: str
    evidence: bytes
    """The line, and for an exception the statement that raised it, which is what many faults declare."""


class TransferErrors:
    def __init__(self) -> None:
        self._by_shape: dict[bytes, TransferError] = {}

    def feed(self, whole: bytes, fresh: int, first_line: int) -> None:
        """`whole` has earlier text up to `fresh`, where line `first_line` starts."""
        found = (itertools.islice(_lines_with(mark, whole, fresh), _READ_IN_A_CHUNK) for mark in _MARKS)
        for start, end in sorted(set(itertools.chain(*found))):
            line = whole[start:end]
            message = _LOGGER.split(line)[-1]
            if len(self._by_shape) == MOST_KEPT or _INSIDE_A_TRACEBACK.search(message):
                continue
            is_exception = b"Error" in message and _EXCEPTION.search(message)
            if not (is_exception or _ERROR.search(line)) or _SAYS_NOTHING.search(message):
                continue
            if (shape := _VARIABLE.sub(b"", message[:200])[:80]) in self._by_shape:
                continue
            earlier = whole[max(0, start - text.CONTEXT_BYTES) : start] if is_exception else b""
            if _TRANSFER.search(Origin.of(earlier, line).text if is_exception else line):
                number = first_line + whole.count(b"\n", fresh, start)
                evidence = b"\n".join([*earlier.splitlines()[-2:], line])
                self._by_shape[shape] = TransferError(number, text.shown(b"", message), evidence)

    def __iter__(self) -> Iterator[TransferError]:
        return iter(self._by_shape.values())


def _lines_with(mark: bytes, whole: bytes, position: int) -> Iterator[tuple[int, int]]:
    while (found := whole.find(mark, position)) >= 0:
        start, position = text.line_around(whole, found)
        yield start, position
