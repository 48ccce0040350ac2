"""Tells a prefill server's workers which transfer ids have a request in its scheduler.

The connector tells them only of requests that have blocks. So they cannot tell a request that is still
queued from one that has never come. The news is plain data in the step's metadata.
"""

from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, TypeVar

from kv_patches.connectors.mooncake.pull_fields import MODULE
from kv_patches.runtime import Hook, members, own_class, wrap
from kv_patches.transfer.abandoned_loads import instances_in

NEWS = "kv_patches_prefill_legs"
"""On the metadata: each transfer id that has changed, and whether it now has a request."""
_HALF = "MooncakeConnectorScheduler"

Result = TypeVar("Result")


class PrefillLeg(Protocol):
    request_id: str
    kv_transfer_params: object


class _LegScheduler(Protocol):
    connector: object


class _PrefillLegs:
    def __init__(self) -> None:
        self.news: dict[str, bool] = {}
        self._transfer_ids: dict[str, str] = {}
        self._requests: Counter[str] = Counter()

    def arrives(self, request: PrefillLeg) -> None:
        params = request.kv_transfer_params
        if isinstance(params, dict) and params.get("do_remote_decode"):
            transfer_id = params.get("transfer_id")
            if isinstance(transfer_id, str) and request.request_id not in self._transfer_ids:
                self._transfer_ids[request.request_id] = transfer_id
                self._requests[transfer_id] += 1
                self.news[transfer_id] = True

    def finishes(self, request: PrefillLeg) -> None:
        transfer_id = self._transfer_ids.pop(request.request_id, None)
        if transfer_id is not None:
            self._requests[transfer_id] -= 1
            if not self._requests[transfer_id]:
                del self._requests[transfer_id]
                self.news[transfer_id] = False


def _watch(half: object, scheduler: _LegScheduler) -> None:
    legs = _PrefillLegs()

    def add(inner: Callable[[PrefillLeg], Result], request: PrefillLeg) -> Result:
        legs.arrives(request)
        return inner(request)

    def finish(inner: Callable[[PrefillLeg], Result], request: PrefillLeg) -> Result:
        legs.finishes(request)
        return inner(request)

    def tell(inner: Callable[[], Result]) -> Result:
        metadata = inner()
        if legs.news:
            setattr(metadata, NEWS, legs.news)
            legs.news = {}
        return metadata

    # Before 0.22 a connector does not hear of a request until it is first in the queue.
    wrap(scheduler, "add_request", add)
    wrap(half, "request_finished", finish)
    wrap(half, "build_connector_meta", tell)


def _on_init(inner: Callable[[], None], scheduler: _LegScheduler) -> None:
    inner()
    connectors: list[Any] = instances_in(scheduler.connector, MODULE, "MooncakeConnector")
    for connector in connectors:
        if not connector.connector_scheduler.is_kv_consumer:
            _watch(connector.connector_scheduler, scheduler)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "Scheduler"), "__init__", _on_init)


HOOK = Hook(
    "vllm.v1.core.sched.scheduler",
    _apply,
    (
        *members("Scheduler", "__init__(...)", "connector", "add_request(request)"),
        f"{MODULE}:MooncakeConnector.connector_scheduler",
        *members(
            f"{MODULE}:{_HALF}",
            "is_kv_consumer",
            "request_finished(request, ...)",
            "build_connector_meta(...)",
        ),
        "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:MultiConnector._connectors",
    ),
)
