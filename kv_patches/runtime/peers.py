"""Counts loads by the peer that they come from, in a table on the board.

A peer's address comes from a request, so a client can make up any number of them. Rules:
1. An engine core names at most `LIMIT` peers. Any other load, and one with no plain address, is `OTHER`'s.
2. In a full table, a new address takes the place of the one that has been unused for longest. That happens
   once in `TURN_SECONDS` for each of three kinds of load, so that none can keep another out: those that did
   not arrive, those that arrived from an engine id in the table, and those that arrived from a new one.
3. A load only arrives if its engine id is real. So for `KEPT_SECONDS` after that, the address that the engine
   id had last keeps its place. Its other addresses do not, since a client can spell one host in many ways.
"""

import math
import re
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass

from kv_patches.runtime.board import BOARD

LIMIT, TURN_SECONDS, KEPT_SECONDS = 100, 10, 3600
OTHER = "other"
OUTCOMES = ("arrived", "failed", "slow", "corrupt")

_LENGTH = 96
_ADDRESS = re.compile(rf"(?=.*:)[\w.:/\[\]-]{{1,{_LENGTH}}}", re.ASCII)
ENTRY = struct.Struct(f"{len(OUTCOMES)}Q{_LENGTH}s")
_WORDS = ENTRY.size // 8


@dataclass
class _PeerEntry:
    index: int
    used_at: float = 0
    arrived_at: float = -math.inf
    engine_id: str = ""


class PeerTable:
    """Only the scheduler's thread counts."""

    def __init__(self) -> None:
        self._places: dict[str, _PeerEntry] = {}
        self._other = _PeerEntry(LIMIT)
        self._next_turn: dict[object, float] = {}

    def count(self, outcome: str, kv_transfer_params: object) -> None:
        params = kv_transfer_params if isinstance(kv_transfer_params, dict) else {}
        host, port = params.get("remote_host"), params.get("remote_port")
        address = str(params.get("remote_bootstrap_addr") or (host and f"{host}:{port}"))
        engine_id = str(params.get("remote_engine_id"))[:_LENGTH] if outcome == "arrived" else None
        now = time.monotonic()
        place = self._places.get(address) or self._admit(address, engine_id, now) or self._other
        place.used_at = now
        if engine_id is not None:
            place.arrived_at, place.engine_id = now, engine_id
        BOARD.table()[place.index * _WORDS + OUTCOMES.index(outcome)] += 1

    def _admit(self, address: str, engine_id: str | None, now: float) -> _PeerEntry | None:
        """`engine_id` is None unless the load has arrived."""
        if not _ADDRESS.fullmatch(address):
            return None
        places, index = self._places, len(self._places)
        if index == LIMIT:
            kind = None if engine_id is None else any(each.engine_id == engine_id for each in places.values())
            if now < self._next_turn.get(kind, now):
                return None
            self._next_turn[kind] = now + TURN_SECONDS
            by_use = sorted(places, key=lambda name: places[name].used_at)
            kept = {
                places[name].engine_id: name
                for name in by_use
                if places[name].arrived_at > now - KEPT_SECONDS
            }
            if not (spare := [name for name in by_use if name not in kept.values()]):
                return None
            index = places.pop(spare[0]).index
        entry = ENTRY.pack(*(0 for _ in OUTCOMES), address.encode())
        BOARD.table()[index * _WORDS : (index + 1) * _WORDS] = memoryview(entry).cast("Q")
        return places.setdefault(address, _PeerEntry(index))


PEERS = PeerTable()


def loads_in_server() -> Iterator[tuple[list[str], int]]:
    """Each count, after its process, peer and outcome. A sum would fall when one process drops a peer."""
    for process, table in enumerate(BOARD.tables()):
        for *counts, name in ENTRY.iter_unpack(table[: (LIMIT + 1) * ENTRY.size]):
            if any(counts):
                peer = name.rstrip(b"\0").decode(errors="replace") or OTHER
                for outcome, count in zip(OUTCOMES, counts, strict=True):
                    yield [str(process), peer, outcome], count
