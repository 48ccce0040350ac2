"""The failed loads that a connector's worker has yet to report.

1. Any thread may add one, and does so before it marks the load as finished. The runner asks for
   finished loads first and failures second, so a failure is never reported later than its load.
2. A failure names every block of the load, in every cache group, but never the null block, which
   stands for the skipped positions of all requests.
3. A load of no blocks only tells the producer to free its own. No request waits for it, so its
   failure is not reported.
4. Nothing is kept once it has been taken.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from kv_patches.runtime import Intervention

NULL_BLOCK = 0
REPORTED = Intervention("failed_loads_reported", "Failed loads that the connector would have kept to itself")


class Unreported:
    def __init__(self) -> None:
        self._failures: deque[tuple[str, set[int]]] = deque()

    @classmethod
    def of(cls, owner: Any) -> "Unreported":
        return vars(owner).get("_kv_patches_unreported") or vars(owner).setdefault(
            "_kv_patches_unreported", cls()
        )

    def add(self, request_id: str, groups: Sequence[Sequence[int]]) -> None:
        blocks = {block for group in groups for block in group}
        if len(groups) > 1:
            blocks.discard(NULL_BLOCK)
        if blocks:
            self._failures.append((request_id, blocks))

    def take(self) -> dict[str, set[int]]:
        """The blocks of each request that has failed since the last call."""
        failures: dict[str, set[int]] = {}
        while self._failures:
            request_id, blocks = self._failures.popleft()
            failures.setdefault(request_id, set()).update(blocks)
        for request_id in failures:
            REPORTED.record("the load of request %r failed", request_id)
        return failures

    def take_blocks(self) -> set[int]:
        return set().union(*self.take().values())
