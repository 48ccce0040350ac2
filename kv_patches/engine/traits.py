"""What the scheduler's rules need to know of particular connectors, so that the rules name none."""

from collections.abc import Callable
from typing import Any

from kv_patches.engine import proved, releases
from kv_patches.engine.addresses import ASCEND_CONNECTORS, CONNECTORS
from kv_patches.engine.children import is_instance, is_kind, leaf_connectors
from kv_patches.runtime import Message

_POOLS, _PAIRS = f"{ASCEND_CONNECTORS}.kv_pool", f"{ASCEND_CONNECTORS}.kv_p2p"
BEST_EFFORT = (
    f"{CONNECTORS}.offloading_connector:OffloadingConnector",
    f"{CONNECTORS}.simple_cpu_offload_connector:SimpleCPUOffloadConnector",
    f"{_POOLS}.ascend_store.ascend_store_connector:AscendStoreConnector",
    f"{_POOLS}.recompute_cpu_offload.recompute_cpu_offload_connector:RecomputeCPUOffloadConnectorV1",
)
"""Caches that promise nothing, and so need no `requires_kv_delivery` in any role."""


def _lmcache_sends(connector: Any) -> bool:
    """Whether LMCache sends to a decode server. The setting is the `lmcache` package's, of any release."""
    try:
        return bool(connector._lmcache_engine.config.enable_pd)
    except AttributeError:
        return False


_MORIIO = f"{CONNECTORS}.moriio.moriio_connector:MoRIIOConnector"
_LMCACHE = f"{CONNECTORS}.lmcache_connector:LMCacheConnectorV1"
_SENDERS: dict[str, Callable[[Any], bool]] = {
    f"{CONNECTORS}.p2p.p2p_nccl_connector:P2pNcclConnector": lambda connector: True,
    _MORIIO: lambda connector: connector.mode.name == "WRITE",
    _LMCACHE: _lmcache_sends,
    "lmcache.integration.vllm.lmcache_connector_v1:LMCacheConnectorV1Dynamic": _lmcache_sends,
    releases.HIDDEN_STATES: releases.writes_hidden_states_at_once,
    f"{_PAIRS}.mooncake_layerwise_connector:MooncakeLayerwiseConnector": lambda connector: True,
    f"{_PAIRS}.sfa_pd_rd2h.connector:SfaRemoteD2HConnector": lambda connector: True,
    f"{_PAIRS}.mooncake.connector:MooncakePushConnector": lambda connector: True,
}
"""For each, whether it sends during the forward pass as it is configured."""

SENDER_SEAMS = (f"{_MORIIO}.mode", f"{_LMCACHE}._lmcache_engine")
SENDERS_IN_SOME_RELEASES = {f"{releases.HIDDEN_STATES}._executor": releases.HIDDEN_STATES_HAS_THREADS}

KEEP_NO_CONFIG = tuple(
    f"{_PAIRS}.{name}_connector:MooncakeConnector" for name in ("mooncake", "mooncake_hybrid")
)
"""Up to vllm-ascend 0.25 they do not call their base class's `__init__`, and so do not know their role."""

UNDELIVERED_MESSAGES = (
    Message("assert num_local_blocks <= len(remote_group)", connector="NixlConnector"),
    Message("assert num_local_blocks <= num_remote_blocks", connector="NixlConnector"),
    Message("Timeout waiting for P side ready", connector="MooncakeConnector"),
)
"""What a decode server logs when a hand-off has no blocks."""

FORGETTING_CONNECTORS: set[str] = set()
"""As "module:Name", those that a patch makes start from a request's real blocks at each admission."""


def sends_in_forward_pass(connector: object) -> bool:
    leaves = leaf_connectors(connector)
    return any(sends(leaf) for leaf in leaves for kind, sends in _SENDERS.items() if is_instance(leaf, kind))


def remembers_blocks(connector: object | None) -> bool:
    """Whether the connector would go on saving a session from blocks that the session has given up."""
    return any(
        is_kind(leaf, "LMCacheMP", "Offloading")
        and not any(is_instance(leaf, address) for address in FORGETTING_CONNECTORS)
        for leaf in leaf_connectors(connector)
    )


def reports_every_load(loader: object) -> bool:
    """Whether the connector reports even an aborted load, and asks for no save that it does not make."""
    kinds = ("Nixl", "Mooncake", "Offloading", "SimpleCPUOffload", "AscendStore", "HF3FS")
    return is_kind(loader, *kinds) or proved.is_among(loader, proved.DECLINED)


def may_give_up_loads(loader: object) -> bool:
    """Whether the connector drops loads when its server is silent, and asks to save what it has loaded."""
    return is_kind(loader, "LMCacheMP")


def loads_only_the_prompts_slots(loader: object) -> bool:
    """Whether the connector can leave the rest of a prompt's last block unwritten. Most copy it whole."""
    return is_kind(loader, "MooncakeLayerwiseConnector")
