"""Symptom: a prefill server under memory pressure answers 200, and the decode server waits for ever.

Cause: the producer preempts a request whose last step is in flight, and frees its blocks. The stale
token then finishes the request, which hands off blocks that it no longer has.

Rules:
1. When the connector `requires_kv_delivery`, stale output is dropped and computed again.
2. A connector requires it if it has the producer role. Best-effort caches do not. `MultiConnector`
   does if any child does. A connector's own value wins, and one that cannot say counts as False.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from kv_patches.runtime import VLLM, Hook, Patch, defines, own_class
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler import upstream
from kv_patches.scheduler.attach import attach, on_every_scheduler, wrap
from kv_patches.scheduler.progress import Progress
from kv_patches.scheduler.tracker import Tracker

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
_ASCEND_POOLS = "vllm_ascend.distributed.kv_transfer.kv_pool"
_ASCEND_BACKPORT = "vllm_ascend.patch.platform.patch_kv_delivery_preemption"
_BEST_EFFORT = (
    f"{_CONNECTORS}.offloading_connector:OffloadingConnector",
    f"{_CONNECTORS}.simple_cpu_offload_connector:SimpleCPUOffloadConnector",
    f"{_ASCEND_POOLS}.ascend_store.ascend_store_connector:AscendStoreConnector",
    f"{_ASCEND_POOLS}.recompute_cpu_offload.recompute_cpu_offload_connector:RecomputeCPUOffloadConnectorV1",
)


def requires_delivery(connector: Any) -> bool:
    return bool(getattr(connector, "requires_kv_delivery", False))


class _Default:
    """Like a property, but a connector may assign its own value over it."""

    def __init__(self, compute: Callable[[Any], bool]) -> None:
        self._compute = compute

    def __get__(self, connector: Any, owner: type | None = None) -> Any:
        return self if connector is None else self._compute(connector)


def _has_producer_role(connector: Any) -> bool:
    # A third-party connector may never call the base class's __init__.
    config = getattr(connector, "_kv_transfer_config", None)
    return config is not None and bool(config.is_kv_producer)


def _any_child_requires_delivery(connector: Any) -> bool:
    return any(map(requires_delivery, connector._connectors))


_DEFAULTS = {
    "KVConnectorBase_V1": _Default(_has_producer_role),
    "MultiConnector": _Default(_any_child_requires_delivery),
}
_IN_BACKPORT = (*_DEFAULTS, "OffloadingConnector", "SimpleCPUOffloadConnector")


def _declare(address: str, *seams: str, optional: bool = False) -> Hook:
    home, _, name = address.partition(":")

    def apply(module: ModuleType) -> None:
        own_class(module, name).requires_kv_delivery = _DEFAULTS.get(name, False)

    return Hook(home, apply, (name, *seams), when=defines(home) if optional else ALWAYS)


def _declare_over_backport(module: ModuleType) -> None:
    """vllm-ascend sets read-only properties that fail on a connector without a transfer config."""
    for name in _IN_BACKPORT:
        getattr(module, name).requires_kv_delivery = _DEFAULTS.get(name, False)


class KvDelivery:
    SEAMS = (*Progress.SEAMS, "Scheduler._preempt_request(request, ...)", "Scheduler.connector")

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._tracker = attach(scheduler, Tracker)
        attach(scheduler, Progress)
        wrap(scheduler, "_preempt_request", self._preempt)

    def _preempt(self, preempt: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = preempt(request, *args, **kwargs)
        if requires_delivery(self._scheduler.connector) or self._feeds_next_stage(request):
            self._tracker.drop(request)
        return result

    def _feeds_next_stage(self, request: Any) -> bool:
        """A vllm-omni stage hands its KV to the next one without a KV connector."""
        sends_kv = getattr(self._scheduler, "_should_transfer_kv_for_request", None)
        return sends_kv is not None and sends_kv(request.request_id)


PATCH = Patch(
    name="scheduler.kv-delivery",
    symptom="A prefill server under memory pressure answers 200, and the decode server waits for ever",
    upstream=(upstream.KV_DELIVERY_FIX,),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.27"),
    not_needed={"this build's scheduler honours requires_kv_delivery": upstream.HONOURS_KV_DELIVERY},
    hooks=(
        on_every_scheduler(KvDelivery, *KvDelivery.SEAMS),
        _declare(f"{_CONNECTORS}.base:KVConnectorBase_V1", "KVConnectorBase_V1._kv_transfer_config"),
        _declare(f"{_CONNECTORS}.multi_connector:MultiConnector", "MultiConnector._connectors"),
        *(_declare(address, optional=True) for address in _BEST_EFFORT),
        Hook(_ASCEND_BACKPORT, _declare_over_backport, _IN_BACKPORT, when=defines(_ASCEND_BACKPORT)),
    ),
)
