"""Turns a log, as people save it, back into the text that the engine wrote. It holds 2 MB at a time.

Only "\\n" ends a line of the file. A line break inside a JSON string becomes "\\r", so that line
numbers stay those that an editor shows.
"""

import gzip
import re
from collections.abc import Iterator
from io import BufferedReader

from kv_patches.cli.display import printable

CHUNK_BYTES = 1 << 20
CONTEXT_BYTES = 4096
"""How far a traceback is followed back, and how much text a message's `...` can stand for."""

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9", b"PK\x03\x04", b"7z\xbc\xaf")
# The escape character as a terminal gets it, and as JSON, syslog and `cat -v` write it.
_COLOURS = {
    start: re.compile(re.escape(start) + rb"\[[0-9;]*[mK]")
    for start in (b"\x1b", b"\\u001b", b"\\u001B", b"#033", b"^[")
}
# JSON inside JSON has several backslashes.
_LINE_BREAK = re.compile(rb"\\\\{0,7}[nr]")
_ESCAPE = re.compile(rb"""\\\\{0,7}(u00[2-7][0-9a-fA-F]|["'/t])""")

_JSON_END = re.compile(r'"\s*(,\s*"[\w@.-]+"\s*:|\}[\s},\]]*$)')
_PREFIX = re.compile(
    r"""
    \.py:\d+\]\                                  # the engine's logger
    | \bpid=\d+[^)]{0,40}\)\                     # its process, or Ray's
    | [{,]\s*"[\w@.-]+"\s*:\s*"                  # a JSON field
    | :\d\d\.\d+(Z|[+-][\d:]+)\ (std\w+\ [FP]\ )?  # a container runtime's time
    | ^\[pod/\S+\]\ | ^\S+\ +\|\                 # kubectl's and Compose's
    """,
    re.VERBOSE,
)
_SHOWN_CHARACTERS = 300
_REST_OF_LINE = re.compile(rb"[^\r\n]{0,%d}" % CONTEXT_BYTES)
# As vLLM, ISO 8601 and glog write it. vLLM gives no year.
_TIME = re.compile(rb"(\d\d)-?(\d\d)[ T](\d\d:\d\d:\d\d)")


def chunks(file: BufferedReader) -> Iterator[bytes]:
    """Each ends with a line, unless that line is longer than a chunk."""
    start = file.peek(8)
    if start.startswith(_OTHER_ARCHIVES):
        raise OSError("it is compressed, and not with gzip: unpack it, or pipe it to `kv-patches explain -`")
    stream = gzip.GzipFile(fileobj=file) if start.startswith(_GZIP) else file
    while chunk := stream.read(CHUNK_BYTES):
        yield as_written(chunk + stream.readline(CHUNK_BYTES))


def as_written(chunk: bytes) -> bytes:
    # Every message is ASCII, which is all that is left of UTF-16 without its zeros.
    chunk = chunk.replace(b"\0", b"")
    for start, colour in _COLOURS.items():
        if start[:1] in chunk and start in chunk:
            chunk = colour.sub(b"", chunk)
    return _ESCAPE.sub(_unescape, _LINE_BREAK.sub(b"\r", chunk)) if b"\\" in chunk else chunk


def _unescape(escape: re.Match[bytes]) -> bytes:
    code = escape[1]
    return bytes([int(code[1:], 16)]) if code[1:] else code.replace(b"t", b" ")


def shown(before: bytes, rest: bytes) -> str:
    """A line without its prefixes, and safe for a terminal. `rest` starts with the fault's message."""
    head, tail = (part.decode(errors="replace") for part in (before[-_SHOWN_CHARACTERS:], rest))
    head = head[max((prefix.end() for prefix in _PREFIX.finditer(head)), default=0) :]
    line = head[-_SHOWN_CHARACTERS // 2 :] + _JSON_END.split(tail, maxsplit=1)[0][:_SHOWN_CHARACTERS]
    return printable(line).strip()


def line_around(whole: bytes, position: int) -> tuple[int, int]:
    """Where the line starts and ends. One that is very long is cut on both sides."""
    earliest = max(0, position - CONTEXT_BYTES)
    start = max(whole.rfind(b"\n", earliest, position) + 1, earliest)
    start = max(whole.rfind(b"\r", start, position) + 1, start)
    rest = _REST_OF_LINE.match(whole, position)
    return start, rest.end() if rest else position


def line_of(match: re.Match[bytes]) -> bytes:
    return match.string[slice(*line_around(match.string, match.start()))]


def time_of(line: bytes) -> str | None:
    """As "12-25 09:00:01", from the line's first time stamp."""
    found = _TIME.search(line)
    return "{}-{} {}".format(*map(bytes.decode, found.groups())) if found else None
