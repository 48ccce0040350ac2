"""Tells a prefill server's workers which transfer ids have a request in its scheduler.

The connector tells them only of requests that have blocks. So they cannot tell a request that is still
queued from one that has never come. The news is plain data in the step's metadata.
"""

from collections import Counter
from typing import Any

from kv_patches.connectors.mooncake.releases import CONNECTOR
from kv_patches.engine.added_fields import PREFILL_LEGS
from kv_patches.engine.children import is_instance, leaf_connectors
from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.runtime import Inner, state_of


class PrefillLegs:
    def __init__(self, half: object) -> None:
        self._news: dict[str, bool] = {}
        self._transfer_ids: dict[str, str] = {}
        self._requests: Counter[str] = Counter()

    def arrive(self, request: Request) -> None:
        params = request.kv_transfer_params
        if isinstance(params, dict) and params.get("do_remote_decode"):
            transfer_id = params.get("transfer_id")
            if isinstance(transfer_id, str) and request.request_id not in self._transfer_ids:
                self._transfer_ids[request.request_id] = transfer_id
                self._requests[transfer_id] += 1
                self._news[transfer_id] = True

    def finish(self, inner: Inner[object], request: Request) -> object:
        if (transfer_id := self._transfer_ids.pop(request.request_id, None)) is not None:
            self._requests[transfer_id] -= 1
            if not self._requests[transfer_id]:
                del self._requests[transfer_id]
                self._news[transfer_id] = False
        return inner(request)

    def tell_workers(self, inner: Inner[object]) -> object:
        metadata = inner()
        if self._news:
            setattr(metadata, PREFILL_LEGS, self._news)
            self._news = {}
        return metadata


def of_scheduler(scheduler: Scheduler) -> list[PrefillLegs]:
    leaves: list[Any] = leaf_connectors(scheduler.connector)
    halves = [leaf.connector_scheduler for leaf in leaves if is_instance(leaf, CONNECTOR)]
    return [state_of(half, PrefillLegs) for half in halves if not half.is_kv_consumer]


def add_request(inner: Inner[None], scheduler: Scheduler, request: Request) -> None:
    """Before 0.22 a connector does not hear of a request until it is first in the queue."""
    for legs in state_of(scheduler, of_scheduler):
        legs.arrive(request)
    inner(request)
