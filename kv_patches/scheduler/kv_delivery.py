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

from kv_patches.runtime import VLLM, Hook, Patch, defines, own_class
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler import releases, stale_output
from kv_patches.scheduler.attach import Rule, enables
from kv_patches.scheduler.releases import CONNECTORS

_ASCEND_POOLS = "vllm_ascend.distributed.kv_transfer.kv_pool"
_ASCEND_BACKPORT = "vllm_ascend.patch.platform.patch_kv_delivery_preemption"
_BEST_EFFORT = (
    f"{CONNECTORS}.offloading_connector:OffloadingConnector",
    f"{CONNECTORS}.simple_cpu_offload_connector:SimpleCPUOffloadConnector",
    f"{_ASCEND_POOLS}.ascend_store.ascend_store_connector:AscendStoreConnector",
    f"{_ASCEND_POOLS}.recompute_cpu_offload.recompute_cpu_offload_connector:RecomputeCPUOffloadConnectorV1",
)


class _Default:
    """Like a property, but a connector may assign its own value over it."""

    def __init__(self, compute: Callable[[object], bool]) -> None:
        self._compute = compute

    def __get__(self, connector: object, owner: type | None = None) -> "_Default | bool":
        return self if connector is None else self._compute(connector)


def _has_producer_role(connector: object) -> bool:
    # A third-party connector may never call the base class's __init__.
    config = getattr(connector, "_kv_transfer_config", None)
    return config is not None and bool(config.is_kv_producer)


def _any_child_requires_delivery(connector: object) -> bool:
    return any(map(stale_output.requires_delivery, vars(connector)["_connectors"]))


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


PATCH = Patch(
    name="scheduler.kv-delivery",
    symptom="A prefill server under memory pressure answers 200, and the decode server waits for ever",
    upstream=(releases.KV_DELIVERY_FIX,),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.27"),
    not_needed={"this build's scheduler honours requires_kv_delivery": releases.HONOURS_KV_DELIVERY},
    needs=(*stale_output.DROPPING_NEEDS, "scheduler.negative-counter"),
    brings=stale_output.DROPPING_BRINGS,
    hooks=(
        enables(Rule.KV_DELIVERY, *stale_output.DROPPING_RULES, seams=stale_output.DROPPING_SEAMS),
        *releases.NEXT_STAGE_HOOKS,
        _declare(releases.CONNECTOR, "KVConnectorBase_V1._kv_transfer_config"),
        _declare(releases.MULTI_CONNECTOR, "MultiConnector._connectors"),
        *(_declare(address, optional=True) for address in _BEST_EFFORT),
        Hook(_ASCEND_BACKPORT, _declare_over_backport, _IN_BACKPORT, when=defines(_ASCEND_BACKPORT)),
    ),
)
