"""Where the connectors, schedulers and orchestrators of vllm-omni's releases differ."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from kv_patches.omni.connectors.declaration import PACKAGE, SHARED_MEMORY, SHM, TE, TRANSFER_ENGINE
from kv_patches.omni.connectors.protocols import (
    ChunkAdapter,
    Metadata,
    Orchestrator,
    SharedMemoryConnector,
)
from kv_patches.runtime import Forwarder, Sign, defines, mentions
from kv_patches.runtime.build import Build

CHUNK_ADAPTER = f"{PACKAGE}.transfer_adapter.chunk_transfer_adapter:OmniChunkTransferAdapter"
_STAGE_PAYLOAD = "vllm_omni.diffusion.worker.stage_payload"
SENDER_STATE = ("put_req_chunk", "request_payload", "code_prompt_token_ids")

# Either is enough, so that a build which has renamed the other is refused, and not taken for 0.18.
KNOWS_RANKS = defines(f"{TRANSFER_ENGINE}:{TE}._query_metadata_at") | defines(
    f"{TRANSFER_ENGINE}:{TE}._sender_endpoints"
)
HAS_PORT_STRIDE = defines(f"{PACKAGE}.utils.initialization:KV_RANK_PORT_STRIDE")
LISTS_KEYS_IN_A_DICT = mentions(f"{SHARED_MEMORY}:{SHM}.__init__", "OrderedDict")
HAS_POOLS = defines("vllm_omni.engine.stage_pool")
HAS_ORCHESTRATOR_BASE = defines("vllm_omni.engine.orchestrator:OrchestratorBase._abort_request_ids")
NOTES_FINISHED_STAGES = defines(
    "vllm_omni.engine.orchestrator:OrchestratorRequestState.finished_final_output_stage_ids"
)
DIFFUSION_SENDS = defines(_STAGE_PAYLOAD)
ADAPTER_HEARS_OF_ABORTS = defines(f"{CHUNK_ADAPTER}.finish_requests")
ADAPTER_RESETS_ON_ABORT = mentions(f"{CHUNK_ADAPTER}.finish_requests", "cleanup_sender")


def releases_bindings(orchestrator: str) -> Sign:
    """Whether this class has one method through which every request leaves it, and knows how it has ended."""
    return NOTES_FINISHED_STAGES & defines(f"{orchestrator}._release_request_bindings")


def ask_size(connector: Any, pool_key: str, host: str, port: int) -> Metadata | None:
    """0.18 asks only its default sender. Threads share the connector, so a stand-in gets that address."""
    if hasattr(connector, "_query_metadata_at"):
        return connector._query_metadata_at(pool_key, host, port)
    stand_in = Forwarder(connector)
    vars(stand_in).update(sender_host=host, sender_zmq_port=port)
    return type(connector)._query_metadata_from_sender(stand_in, pool_key)


def has_started(connector: object) -> bool:
    """A transfer-engine connector whose start failed is closed too, when it is collected."""
    return hasattr(connector, "zmq_ctx")


def unlister(connector: SharedMemoryConnector) -> Callable[[str], object]:
    """Takes a key off the connector's own list: none in 0.18, a set, or from 0.32 a dict with a lock."""
    keys = getattr(connector, "_pending_keys", set[str]())
    if isinstance(keys, set):
        return keys.discard
    lock = connector._pending_keys_lock

    def unlist(key: str) -> None:
        with lock:
            keys.pop(key, None)

    return unlist


def reset_sender(adapter: ChunkAdapter, external_req_id: str) -> None:
    if hasattr(adapter, "cleanup_sender"):
        adapter.cleanup_sender(external_req_id)
        return
    # 0.18.0rc1 has only `cleanup`, which also replaces a queue that another thread reads.
    for name in SENDER_STATE:
        getattr(adapter, name).pop(external_req_id, None)


def companions(orchestrator: Orchestrator) -> Mapping[str, Mapping[str, str]]:
    """Each request's companions for guidance, before there were pools. 0.20.0rc1 has them in a tracker."""
    return getattr(orchestrator, "_cfg_tracker", orchestrator)._companion_map


@functools.cache
def diffusion_sends() -> bool:
    return Build.installed().source.exists(_STAGE_PAYLOAD)


def external_id(request: object) -> str | None:
    """A stage's core may make plain vLLM requests, which have no second id."""
    return getattr(request, "external_req_id", None)


def pins_by_action(config: type) -> bool:
    """Whether this is the `ReplicateConfig` of Mooncake 0.3.13."""
    return hasattr(config, "soft_pin_action") and not hasattr(config, "with_soft_pin")
