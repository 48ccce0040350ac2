"""The one way for a connector's worker to report a failed asynchronous load.

A patch calls `report`, has `rows(...)` in its adapter, and declares `needs=NEEDS`: the stock scheduler
dies at failed blocks on a model with several cache groups.

1. Any thread may report a failure, and does so before it marks the load as finished. The runner
   takes finished loads first, so a failure never reaches the scheduler later than its load's end.
2. A runner that takes failures by request (vLLM 0.30 and later) gets the request. Any other gets
   every block of the load, in every cache group, but never the null block, which stands for the
   skipped positions of all requests.
3. A load of no blocks only tells the producer to free its own. No request waits for it, so its
   failure is not reported.
4. Nothing is kept once it has been taken.
"""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

from kv_patches.runtime import (
    Inner,
    Intervention,
    Patch,
    Row,
    Sign,
    Target,
    state_of,
)
from kv_patches.runtime.signs import ALWAYS
from kv_patches.transfer.releases import BY_REQUEST

NEEDS = ("worker.failed-loads",)
NULL_BLOCK = 0
REPORTED = Intervention("failed_loads_reported", "Failed loads that a patch reported for its connector")


class TransferResults(Protocol):
    finished_sending: set[str]
    finished_recving: set[str]
    failed_recving: set[str]


class Connector(Protocol):
    connector_worker: object


class _Unreported:
    def __init__(self, worker: object) -> None:
        self.failures: deque[tuple[str, set[int]]] = deque()
        self.taken_by_request = False

    def take(self) -> dict[str, set[int]]:
        taken: dict[str, set[int]] = {}
        while self.failures:
            request_id, blocks = self.failures.popleft()
            taken.setdefault(request_id, set()).update(blocks)
        for request_id in taken:
            REPORTED.record("the load of request %r failed", request_id)
        return taken


def report(worker: object, request_id: str, groups: Sequence[Sequence[int]]) -> None:
    """Reports a failed load, which the runner takes with the connector's next results.

    `worker` is the connector's `connector_worker`, and `groups` the load's blocks by cache group.
    """
    if blocks := {block for group in groups for block in group} - {NULL_BLOCK}:
        state_of(worker, _Unreported).failures.append((request_id, blocks))


def _add_failed_blocks(inner: Inner[set[int]], connector: Connector) -> set[int]:
    unreported = state_of(connector.connector_worker, _Unreported)
    if unreported.taken_by_request or not unreported.failures:
        return inner()
    return inner().union(*unreported.take().values())


def _add_failed_requests(
    inner: Inner[TransferResults], connector: Connector, finished_req_ids: set[str]
) -> TransferResults:
    results, unreported = inner(finished_req_ids), state_of(connector.connector_worker, _Unreported)
    unreported.taken_by_request = True
    results.failed_recving.update(unreported.take())
    return results


def rows(connector: Target, *patches: Patch | str, when: Sign = ALWAYS) -> tuple[Row, ...]:
    """Rows that hand the failures to the runner through the class `connector`."""
    return (
        connector.each(
            "get_block_ids_with_load_errors()",
            _add_failed_blocks,
            *patches,
            uses=["connector_worker"],
            when=when,
        ),
        connector.each(
            "get_transfer_results(finished_req_ids)", _add_failed_requests, *patches, when=when & BY_REQUEST
        ),
    )
