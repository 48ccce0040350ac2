"""What differs between the releases of vLLM's LMCache connectors, and of the `lmcache` package."""

import inspect
import sys
from typing import Any

from kv_patches.engine.addresses import CONNECTORS
from kv_patches.engine.children import is_kind
from kv_patches.runtime import defines, mentions

MODULE = f"{CONNECTORS}.lmcache_mp_connector"
IS_FALLBACK = defines(f"{MODULE}:LMCacheMPConnectorUpstream")
"""From 0.22 `LMCacheMPConnector` names the package's connector, if it has one, and vLLM's has this name."""
IS_THE_PACKAGES = mentions(MODULE, "need_flush_before_forward")


def frees_by_salt(adapter: object) -> bool:
    """Older versions of the package have no salt, or do not free locks."""
    free = getattr(adapter, "free_lookup_locks", None)
    return free is not None and "cache_salt" in inspect.signature(free).parameters


def salt_of(tracker: object) -> str:
    return getattr(tracker, "cache_salt", "")


def future_of(adapter: Any, request_id: str, first_id: str) -> Any:
    """A save's future. Some adapters keep one for the whole batch, under its first request, in a pair."""
    entry = adapter.store_futures.get(request_id) or adapter.store_futures.get(first_id)
    return entry[0] if isinstance(entry, tuple) else entry


def is_over(adapter: object, future: Any) -> bool:
    """An adapter that has a heartbeat gives up its saves when the server stops answering."""
    return future.query() or not getattr(adapter, "is_healthy", True)


def what_keys_hold(connector: object) -> tuple[bool, bool]:
    """Whether the connector's own keys have the salt, and whether they have the whole hash of each medium."""
    # Older versions of the package keep 16 bits of that hash.
    has_media = hasattr(sys.modules.get("lmcache.integration.vllm.utils"), "mm_hash_to_token_values")
    if not is_kind(connector, "LMCacheMPConnector"):
        return False, has_media
    tracker = getattr(sys.modules[type(connector).__module__], "LMCacheMPRequestTracker", None)
    fields = getattr(tracker, "__annotations__", {})
    return "cache_salt" in fields, has_media and "mm_adjusted_prompt_ids" in fields


def blends(connector: object) -> bool:
    config = getattr(vars(connector).get("_lmcache_engine"), "config", None)
    return bool(getattr(config, "enable_blending", False))


def has_failed_load(connector: object) -> bool:
    """Whether this step's load has failed on this worker. Older versions of the package do not notice."""
    return bool(getattr(vars(connector).get("_lmcache_engine"), "_invalid_block_ids", None))


def moves_layers(connector: object) -> bool:
    config = getattr(vars(connector).get("_lmcache_engine"), "config", None)
    return bool(getattr(config, "use_layerwise", False))


def can_check_layers(connector: Any) -> bool:
    """Blending leaves gaps on purpose, and older versions of the package cannot report a failed load."""
    can_report = hasattr(vars(connector).get("_lmcache_engine"), "_invalid_block_ids")
    return can_report and moves_layers(connector) and not blends(connector)


def cache_of(connector: Any) -> Any:
    """A worker's `LMCacheEngine`, or None if that has failed to start."""
    return getattr(connector._lmcache_engine, "lmcache_engine", None)
