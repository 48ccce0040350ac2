"""What transfers hold now, as each engine core leaves it on the board for /metrics."""

import time
from dataclasses import dataclass

from kv_patches.runtime.board import BOARD

KINDS = ("load", "save", "extraction")
CELLS = [f"{kind} {field}" for kind in KINDS for field in ("requests", "blocks", "since")]


@dataclass
class Held:
    requests: int = 0
    blocks: int = 0
    since: float = 0
    """When the oldest began, by `time.monotonic`, which a host's processes share."""

    def add(self, blocks: int, since: float, requests: int = 1) -> None:
        self.since = min(self.since, since) if self.requests else since
        self.requests += requests
        self.blocks += blocks

    def oldest_seconds(self) -> float:
        """The age of the oldest hold. It is computed at the scrape, so it grows while the engine is stuck."""
        return max(0, time.monotonic() - self.since) if self.requests else 0


def show_held(kind: str, held: Held) -> None:
    # In this order, a scrape that sees a request also sees when it began.
    if held.requests:
        BOARD.set(f"{kind} since", int(held.since * 1000))
    BOARD.set(f"{kind} blocks", held.blocks)
    BOARD.set(f"{kind} requests", held.requests)


def held_in_server() -> dict[str, Held]:
    totals = {kind: Held() for kind in KINDS}
    for row in BOARD.rows(CELLS):
        for kind, total in totals.items():
            if requests := row[f"{kind} requests"]:
                total.add(row[f"{kind} blocks"], row[f"{kind} since"] / 1000, requests)
    return totals
