"""Symptom: a prefill server under memory pressure answers 200, and the decode server waits for ever.

Cause: the producer preempts a request whose last step is in flight, and frees its blocks. The stale
token then finishes the request, which hands off blocks that it no longer has.

Rules:
1. When the connector `requires_kv_delivery`, stale output is dropped and computed again.
2. A connector requires it if it has the producer role. Best-effort caches do not. `MultiConnector`
   does if any child does. A connector's own value wins, and one that cannot say counts as False.
3. A connector that sends during the forward pass has delivered by the time that its output is stale, and
   would send again to a peer that has moved on. It does not require it, nor does a `MultiConnector` with it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from kv_patches.runtime import VLLM, Hook, defines, mentions, own_class, release, wrap
from kv_patches.runtime.patch import ServerConfig
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler import releases
from kv_patches.scheduler.proved import ASCEND_CONNECTORS
from kv_patches.scheduler.releases import CONNECTORS

_POOLS, _PAIRS = f"{ASCEND_CONNECTORS}.kv_pool", f"{ASCEND_CONNECTORS}.kv_p2p"
_ASCEND_BACKPORT = "vllm_ascend.patch.platform.patch_kv_delivery_preemption"
_BEST_EFFORT = (
    f"{CONNECTORS}.offloading_connector:OffloadingConnector",
    f"{CONNECTORS}.simple_cpu_offload_connector:SimpleCPUOffloadConnector",
    f"{_POOLS}.ascend_store.ascend_store_connector:AscendStoreConnector",
    f"{_POOLS}.recompute_cpu_offload.recompute_cpu_offload_connector:RecomputeCPUOffloadConnectorV1",
)


def _lmcache_sends(connector: Any) -> bool:
    """Whether LMCache sends to a decode server. The setting is the `lmcache` package's, of any release."""
    try:
        return bool(connector._lmcache_engine.config.enable_pd)
    except AttributeError:
        return False


_MORIIO = f"{CONNECTORS}.moriio.moriio_connector:MoRIIOConnector"
_LMCACHE = f"{CONNECTORS}.lmcache_connector:LMCacheConnectorV1"
_HIDDEN_STATES = f"{CONNECTORS}.example_hidden_states_connector:ExampleHiddenStatesConnector"
_SENDERS: dict[str, Callable[[Any], bool]] = {
    f"{CONNECTORS}.p2p.p2p_nccl_connector:P2pNcclConnector": lambda connector: True,
    _MORIIO: lambda connector: connector.mode.name == "WRITE",
    _LMCACHE: _lmcache_sends,
    "lmcache.integration.vllm.lmcache_connector_v1:LMCacheConnectorV1Dynamic": _lmcache_sends,
    # From 0.22 it has threads, which write a request's file after the request has finished.
    _HIDDEN_STATES: lambda connector: "_executor" not in vars(connector),
    f"{_PAIRS}.mooncake_layerwise_connector:MooncakeLayerwiseConnector": lambda connector: True,
    f"{_PAIRS}.sfa_pd_rd2h.connector:SfaRemoteD2HConnector": lambda connector: True,
    f"{_PAIRS}.mooncake.connector:MooncakePushConnector": lambda connector: True,
}
"""For each, whether it sends during the forward pass as it is configured."""

_SEAMS = (f"{_MORIIO}.mode", f"{_LMCACHE}._lmcache_engine", *releases.CHILDREN_SEAMS)


def is_required(connector: object) -> bool:
    return bool(getattr(connector, "requires_kv_delivery", False))


def sends_in_forward_pass(connector: object) -> bool:
    if releases.is_instance(connector, releases.MULTI_CONNECTOR):
        return any(map(sends_in_forward_pass, vars(connector)["_connectors"]))
    return any(sends(connector) for kind, sends in _SENDERS.items() if releases.is_instance(connector, kind))


class _Default:
    """Like a property, but a connector may assign its own value over it."""

    def __init__(self, compute: Callable[[object], bool]) -> None:
        self._compute = compute

    def __get__(self, connector: object, owner: type | None = None) -> "_Default | bool":
        if connector is None:
            return self
        return self._compute(connector) and not sends_in_forward_pass(connector)


def _has_producer_role(connector: object) -> bool:
    # A third-party connector may never call the base class's __init__.
    config = getattr(connector, "_kv_transfer_config", None)
    return config is not None and bool(config.is_kv_producer)


def _any_child_requires_it(connector: object) -> bool:
    return any(map(is_required, vars(connector)["_connectors"]))


_DEFAULTS = {
    "KVConnectorBase_V1": _Default(_has_producer_role),
    "MultiConnector": _Default(_any_child_requires_it),
}
_IN_BACKPORT = (*_DEFAULTS, "OffloadingConnector", "SimpleCPUOffloadConnector")


def _declare(address: str, *seams: str, optional: bool = False) -> Hook:
    home, _, name = address.partition(":")

    def apply(module: ModuleType) -> None:
        own_class(module, name).requires_kv_delivery = _DEFAULTS.get(name, False)

    return Hook(home, apply, (name, *seams), when=defines(home) if optional else ALWAYS)


def _give_its_role(home: str) -> Hook:
    """Gives vllm-ascend's Mooncake connectors their transfer config, which up to 0.25 they do not keep."""
    address = f"{home}:MooncakeConnector.__init__"

    def build(init: Callable[[ServerConfig], None], connector: object, vllm_config: ServerConfig) -> None:
        init(vllm_config)
        vars(connector)["_kv_transfer_config"] = vllm_config.kv_transfer_config

    def apply(module: ModuleType) -> None:
        wrap(own_class(module, "MooncakeConnector"), "__init__", build)

    lacks_it = defines(address) & ~mentions(address, "super") & ~mentions(address, "_kv_transfer_config")
    return Hook(home, apply, (f"{address}(vllm_config, ...)",), when=lacks_it)


def _declare_over_backport(module: ModuleType) -> None:
    """vllm-ascend sets read-only properties that fail on a connector without a transfer config."""
    for name in _IN_BACKPORT:
        getattr(module, name).requires_kv_delivery = _DEFAULTS.get(name, False)


DEFAULT_HOOKS = (
    _declare(releases.CONNECTOR, "KVConnectorBase_V1._kv_transfer_config", *_SEAMS),
    _declare(releases.MULTI_CONNECTOR),
    releases.expects(f"{_HIDDEN_STATES}._executor", where=defines(_HIDDEN_STATES) & release(VLLM, ">=0.22")),
)
HOOKS = (
    *DEFAULT_HOOKS,
    *(_declare(address, optional=True) for address in _BEST_EFFORT),
    *map(_give_its_role, releases.ASCEND_MOONCAKE_MODULES),
    Hook(_ASCEND_BACKPORT, _declare_over_backport, _IN_BACKPORT, when=defines(_ASCEND_BACKPORT)),
)
