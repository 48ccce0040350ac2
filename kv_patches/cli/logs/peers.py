"""Sums the known lines of a log up by the peer that they name."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from kv_patches.cli.logs import text

MOST_PEERS, MOST_REQUESTS = 200, 100_000
"""A client can name any peer, so only this many of each are kept for a log."""

_BEFORE_A_PEER = (
    rb"remote_(?:host|bootstrap_addr)'?[=:] ?'",  # NIXL's context, and an overdue transfer
    rb"' from '",
    rb"has failed: '",
    rb"have failed: (?:the connection to )?(?=tcp://)",
    rb"(?:cannot ask|could not tell) '",
    rb"bootstrap servers? \W{0,2}(?=http)",
    rb"Sending to ",
    rb"(?:connect to target|connect to segment|timeout to|for endpoint): ",
    rb"(?:dest_addr|destination|source)=",
)
_HOST = rb"(?:\w+://)?(\[[\w:.%]{2,60}\]|(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{0,4}(?=')|[\w.-]{1,200})"
_PEER = re.compile(rb"(?:%s)%s" % (b"|".join(_BEFORE_A_PEER), _HOST))
_MARKS = [b"remote_", b"' from '", b"e failed: ", b"s failed: ", b" ask ", b" tell ", b"bootstrap"]
_MARKS += [b"Sending to ", b" to target", b" to segment", b" to: ", b"endpoint: ", b"="]
"""A flood of lines that have none of these is not searched line by line."""
_REQUEST = re.compile(rb"(?:request |request_id': |pulls of \[)'([^']{1,200})'")


@dataclass
class NamedPeer:
    host: str
    first_line: bytes
    last_line: bytes = b""
    lines: int = 0
    requests: set[int] = field(default_factory=set)
    """The hashes of their ids. Every rank logs a failure, so there are often more lines than requests."""


class Peers:
    def __init__(self) -> None:
        self._peers: dict[bytes, NamedPeer] = {}
        self._requests = 0

    def note(self, matches: Collection[re.Match[bytes]]) -> None:
        """Takes the matches of a chunk. Those of one line end together, and the longest is read."""
        joined = b"\n".join([match[0] for match in matches])
        if not any(mark in joined for mark in _MARKS):
            return
        latest = {}
        by_line = {match.end(): match for match in sorted(matches, key=re.Match.start, reverse=True)}
        for match in reversed(by_line.values()):
            if not (named := _PEER.search(match[0])):
                continue
            host = named[1].strip(b"[]")
            if host not in self._peers and len(self._peers) < MOST_PEERS:
                self._peers[host] = NamedPeer(host.decode(), text.line_of(match))
            if peer := self._peers.get(host):
                peer.lines += 1
                latest[host] = match
                if self._requests < MOST_REQUESTS and (request := _REQUEST.search(match[0])):
                    self._requests += hash(request[1]) not in peer.requests
                    peer.requests.add(hash(request[1]))
        for host, match in latest.items():
            self._peers[host].last_line = text.line_of(match)

    def worst_first(self) -> list[NamedPeer]:
        return sorted(self._peers.values(), key=lambda peer: -peer.lines)
