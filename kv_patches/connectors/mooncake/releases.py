"""What differs between the releases of vLLM's `MooncakeConnector`."""

import dataclasses
import sys
from typing import Any, cast

from kv_patches.connectors.mooncake.protocols import PullMeta, XferMetadata
from kv_patches.engine.addresses import CONNECTORS
from kv_patches.engine.children import is_instance
from kv_patches.runtime import VLLM, defines, mentions, release

MODULE, UTILS = f"{CONNECTORS}.mooncake.mooncake_connector", f"{CONNECTORS}.mooncake.mooncake_utils"
WORKER, HALF = f"{MODULE}:MooncakeConnectorWorker", f"{MODULE}:MooncakeConnectorScheduler"
PULL, BOOTSTRAP = f"{MODULE}:MooncakeXferMetadata", f"{UTILS}:MooncakeBootstrapServer"
CONNECTOR, STATE_SPEC = f"{MODULE}:MooncakeConnector", "vllm.v1.kv_cache_interface:MambaSpec"
PP_SIZE = "remote_pp_size"
"""A field that a pull has from 0.30. The patches add it under that name, so a stock 0.30 peer fits."""

HANDLES_FAILED_PULLS = defines(f"{WORKER}._handle_failed_recv") | defines(f"{MODULE}:PullReqMeta.failed")
ANSWERS_AFTER_REFUSAL = ~mentions(f"{WORKER}.send_kv_to_decode", "ok_ready_reqs") & ~defines(
    f"{PULL}.block_lens"
)
BOUNDS_REGISTRATION = mentions(f"{WORKER}.register_worker_with_bootstrap", "TimeoutException")
BINDS_THREADS = defines(f"{WORKER}.device_id")
HAS_LAYERWISE_MODE = defines(f"{MODULE}:_use_layerwise")
REPLICATES_STATE = release(VLLM, ">=0.35")
PAGE_ORDER = "kv_cache_layout | vllm.config.cache:CacheConfig.kv_cache_layout"
SPANS_NODES = mentions(f"{MODULE}:get_mooncake_bootstrap_addr", "master_addr")
MISTAKES_KERNEL_BLOCKS = (
    defines(f"{WORKER}._sync_block_size_with_kernel")
    & ~defines(f"{WORKER}._logical_to_kernel_block_ids")
    & release(VLLM, "<0.25")
)
"""From 0.20 to 0.24. An earlier release does not start if its kernel splits blocks."""
MAPS_HEADS = mentions(f"{MODULE}:_compute_sender_transfer_plan", "total_num_kv_heads")
KNOWS_PAGES = defines(f"{WORKER}._layer_specs") | release(VLLM, ">=0.25")
_KNOWS_LAYERS = defines(f"{MODULE}:_align_transfer_regions") | release(VLLM, ">=0.24")
LACKS_STAGES = _KNOWS_LAYERS & ~defines(f"{PULL}.{PP_SIZE}")
LOOKS_UP_OTHER_LAYERS = LACKS_STAGES & mentions(f"{WORKER}._get_transfer_regions", "_layer_specs")
OVERRUNS_KERNEL_BLOCKS = KNOWS_PAGES & ~mentions(
    f"{WORKER}.register_kv_caches", "_physical_blocks_per_logical_kv_block"
)


def module() -> Any:
    return sys.modules[MODULE]


def block_groups(pull: PullMeta) -> list[list[int]]:
    """The load's blocks for each cache group. 0.18 has one flat list."""
    blocks = pull.local_block_ids
    return cast(list[list[int]], [blocks] if blocks and isinstance(blocks[0], int) else blocks)


def reads_by_itself(worker: object) -> bool:
    """Whether it belongs to 0.36's `MooncakePullConnector`, with which no prefill worker writes."""
    return is_instance(worker, f"{CONNECTORS}.mooncake.mooncake_pull_connector:MooncakePullConnectorWorker")


def is_layerwise(half: object) -> bool:
    """Whether the prefill workers write each layer as it is computed, which they may from 0.36."""
    return getattr(half, "_layerwise", False)


def takes_states(half: object) -> bool:
    """Whether the connector transfers Mamba states, which it does from 0.25."""
    return hasattr(half, "_has_mamba")


def uncompared_length(worker: object) -> int | None:
    """On 0.18, the bytes of a block in each tensor. Later releases put them in the pull, and compare them."""
    return getattr(worker, "block_len", None)


def page_order(worker: Any) -> str | None:
    """The order of heads (H) and tokens (N) in a page, as in "NHD", or from 0.29 in "LBNHC"."""
    return getattr(worker, "kv_cache_layout", None) or getattr(
        worker.vllm_config.cache_config, "kv_cache_layout", None
    )


def decode_stages(pull: XferMetadata) -> int:
    return getattr(pull, PP_SIZE, None) or 1


def layer_specs(worker: object) -> dict[str, Any]:
    """The cache spec of each layer, which a worker knows from 0.25."""
    return getattr(worker, "_layer_specs", {})


def is_replicated(state_spec: object) -> bool:
    return getattr(state_spec, "tp_replicated", False)


def is_padded(spec: Any) -> bool:
    padded = getattr(spec, "page_size_padded", None)
    return bool(padded and padded > dataclasses.replace(spec, page_size_padded=None).page_size_bytes)


def bind_thread_to_device(worker: object) -> None:
    """A new thread starts on device 0. The connector binds its own threads from 0.20."""
    getattr(worker, "_bind_sender_thread_device", bool)()


def imports_engine_late() -> bool:
    """From 0.36 the connector imports Mooncake's `TransferEngine` only if it uses it."""
    return "TransferEngine" not in vars(module())
