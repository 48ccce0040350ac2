"""The engines' connectors: what operators call each, and how a class or a log shows which one it is."""

import re
from dataclasses import dataclass

from kv_patches.runtime.engines import ASCEND, OMNI, VLLM, Engine

_VLLM = "vllm.distributed.kv_transfer.kv_connector.v1"
_ASCEND = "vllm_ascend.distributed.kv_transfer"
_OMNI = "vllm_omni.distributed.omni_connectors.connectors"


@dataclass(frozen=True)
class KnownConnector:
    engine: Engine
    names: tuple[str, ...]
    """Its names in the engine's config. A patch declares the first."""
    words: tuple[str, ...]
    """Short words for it in KV_PATCHES and on the command line. Connectors may share a word."""
    modules: tuple[str, ...]
    """How the names of its modules begin."""
    files: str = ""
    """A pattern for its file names, by which a log line shows it. No other code may match."""

    @property
    def name(self) -> str:
        return self.names[0]


_SHARED_FILES = r"(base|pull|push)_(scheduler|worker)"
CONNECTORS = (
    KnownConnector(
        VLLM,
        ("NixlConnector", "NixlPullConnector", "NixlPushConnector"),
        ("nixl",),
        (f"{_VLLM}.nixl",),
        f"nixl_connector|{_SHARED_FILES}",
    ),
    KnownConnector(VLLM, ("MooncakeConnector",), ("mooncake",), (f"{_VLLM}.mooncake",), "mooncake_connector"),
    KnownConnector(
        VLLM,
        ("MooncakeStoreConnector",),
        ("mooncake-store",),
        (f"{_VLLM}.mooncake.store", f"{_VLLM}.mooncake_store"),
    ),
    KnownConnector(
        VLLM,
        ("MultiConnector", "AscendMultiConnector"),
        ("multi",),
        (f"{_VLLM}.multi_connector", f"{_ASCEND}.ascend_multi_connector"),
    ),
    KnownConnector(
        VLLM,
        ("OffloadingConnector",),
        ("offloading", "offload"),
        (f"{_VLLM}.offloading", "vllm.v1.kv_offload"),
    ),
    KnownConnector(
        VLLM,
        ("SimpleCPUOffloadConnector", "AscendSimpleCPUOffloadConnector"),
        ("simple-cpu-offload", "offload"),
        (f"{_VLLM}.simple_cpu_offload", "vllm.v1.simple_kv_offload", f"{_ASCEND}.kv_pool.simple_cpu_offload"),
    ),
    KnownConnector(
        VLLM,
        ("LMCacheConnectorV1", "LMCacheAscendConnector"),
        ("lmcache",),
        (f"{_VLLM}.lmcache_connector", f"{_VLLM}.lmcache_integration.vllm_v1_adapter"),
    ),
    KnownConnector(
        VLLM,
        ("LMCacheMPConnector", "LMCacheMPConnectorUpstream"),
        ("lmcache-mp", "lmcache"),
        (
            f"{_VLLM}.lmcache_mp_connector",
            f"{_VLLM}.lmcache_integration.multi_process_adapter",
            "lmcache.integration.vllm.lmcache_mp_connector",
        ),
        "lmcache_mp_connector",
    ),
    KnownConnector(VLLM, ("HF3FSKVConnector",), ("hf3fs",), (f"{_VLLM}.hf3fs",), "hf3fs_connector"),
    KnownConnector(VLLM, ("MoRIIOConnector",), ("moriio",), (f"{_VLLM}.moriio",), r"moriio_\w+"),
    KnownConnector(
        VLLM,
        ("ExampleHiddenStatesConnector",),
        ("hidden-states",),
        (f"{_VLLM}.example_hidden_states",),
        "example_hidden_states_connector",
    ),
    KnownConnector(
        ASCEND,
        ("MooncakeConnectorV1",),
        ("ascend-mooncake", "mooncake"),
        (f"{_ASCEND}.kv_p2p.mooncake_connector",),
        "mooncake_connector",
    ),
    KnownConnector(
        ASCEND,
        ("MooncakeHybridConnector",),
        ("mooncake-hybrid", "mooncake"),
        (f"{_ASCEND}.kv_p2p.mooncake_hybrid_connector",),
        "mooncake_hybrid_connector",
    ),
    KnownConnector(
        ASCEND,
        ("MooncakeLayerwiseConnector",),
        ("mooncake-layerwise", "mooncake"),
        (f"{_ASCEND}.kv_p2p.mooncake_layerwise_connector",),
        "mooncake_layerwise_connector",
    ),
    KnownConnector(
        ASCEND,
        (
            "MooncakePullConnector",
            "MooncakeConnectorV2",
            "MooncakePushConnector",
            "MooncakeSFACompatibleConnector",
        ),
        ("mooncake",),
        (f"{_ASCEND}.kv_p2p.mooncake.", f"{_ASCEND}.kv_p2p.mooncake_sfa"),
        _SHARED_FILES,
    ),
    KnownConnector(
        ASCEND,
        ("MooncakeD2RHConnectorV1",),
        ("mooncake-d2rh", "mooncake"),
        (f"{_ASCEND}.kv_p2p.mooncake_d2rh_connector",),
        "mooncake_d2rh_connector",
    ),
    KnownConnector(ASCEND, ("SfaRemoteD2HConnector",), ("sfa-d2h",), (f"{_ASCEND}.kv_p2p.sfa_pd_rd2h",)),
    KnownConnector(
        ASCEND,
        ("AscendStoreConnector", "MooncakeConnectorStoreV1"),
        ("ascend-store",),
        (f"{_ASCEND}.kv_pool.ascend_store",),
        "ascend_store_connector|pool_(scheduler|worker)",
    ),
    KnownConnector(
        OMNI,
        ("MooncakeTransferEngineConnector",),
        ("omni-mooncake", "mooncake"),
        (f"{_OMNI}.mooncake_transfer_engine_connector",),
        "mooncake_transfer_engine_connector",
    ),
    KnownConnector(
        OMNI,
        ("MoriTransferEngineConnector",),
        ("omni-mori",),
        (f"{_OMNI}.mori_transfer_engine_connector",),
        "mori_transfer_engine_connector",
    ),
    KnownConnector(OMNI, ("SharedMemoryConnector",), ("shm",), (f"{_OMNI}.shm_connector",), "shm_connector"),
    KnownConnector(
        OMNI,
        ("MooncakeStoreConnector",),
        ("omni-store", "mooncake-store"),
        (f"{_OMNI}.mooncake_store_connector",),
        "mooncake_store_connector",
    ),
)


def declared(name: str, engine: Engine) -> KnownConnector | None:
    """The connector that `name` means to `engine`. vLLM and vllm-omni each have a MooncakeStoreConnector."""
    named = [each for each in CONNECTORS if name in each.names]
    return min(named, key=lambda each: each.engine is not engine, default=None)


def owning(module: str) -> KnownConnector | None:
    owners = [(len(start), each) for each in CONNECTORS for start in each.modules if module.startswith(start)]
    return max(owners, key=lambda owner: owner[0])[1] if owners else None


def children_of(connector: object) -> list[object]:
    """Those of a `MultiConnector`. A connector from another package may keep anything under that name."""
    kept = getattr(connector, "_connectors", None)
    return [each for each in kept if hasattr(each, "build_connector_meta")] if isinstance(kept, list) else []


def called(word: str) -> list[KnownConnector]:
    """The connectors that have this word or name, in any case and with any punctuation."""
    return [each for each in CONNECTORS if _letters(word) in map(_letters, (*each.words, *each.names))]


def _letters(word: str) -> str:
    return re.sub(r"[-_ ]", "", word.lower())
