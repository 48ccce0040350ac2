"""Says which layout a server's KV has, so that KV of another is not loaded.

A layout is the settings that the connector does not convert, each under the name that an operator knows.
It travels in the fingerprint. Only the settings that both servers state are compared, so a stock peer, which
states none, is judged by the connector's own gate on what its hand-off and handshake show.
"""

import reprlib
from collections.abc import Mapping
from typing import Any

from kv_patches.runtime import members
from kv_patches.transfer import releases

KV_TYPE = "--kv-cache-dtype"
_KEY = "layout:"
SEAMS = (
    *members(
        "vllm.config.model:ModelConfig",
        "get_head_size()",
        "get_total_num_kv_heads()",
        "get_total_num_hidden_layers()",
    ),
    "vllm.config.cache:CacheConfig.cache_dtype",
    *releases.SPEC_SEAMS,
)

Settings = Mapping[str, str | int | None]
"""A value of None is not stated. One with commas is a list, and fits another with which it shares an item."""


def of_server(config: Any, cache: Any, of_connector: Settings) -> dict[str, str]:
    """The fingerprint's entries for a server with this `VllmConfig` and `KVCacheConfig`."""
    model, (kv_types, state_types) = config.model_config, releases.cache_types(cache)
    if "e5m2" in config.cache_config.cache_dtype:  # The cache has either kind of FP8 as bytes.
        kv_types = {config.cache_config.cache_dtype}
    settings = {
        KV_TYPE: ",".join(sorted(kv_types)),
        "the types of Mamba states": ",".join(sorted(state_types)),
        "the model's layers": model.get_total_num_hidden_layers(),
        "the model's KV heads": model.get_total_num_kv_heads(),
        "the model's head size": model.get_head_size(),
        **of_connector,
    }
    return stated(settings)


def stated(settings: Settings) -> dict[str, str]:
    return {_KEY + name: str(value) for name, value in settings.items() if value not in (None, "")}


def difference(prefill: Mapping[str, str], decode: Mapping[str, str]) -> str | None:
    """Why the KV of one fingerprint cannot be loaded under the other's layout. None if nothing shows that."""
    for key in filter(prefill.__contains__, decode):
        if key.startswith(_KEY) and set(prefill[key].split(",")).isdisjoint(decode[key].split(",")):
            name, (theirs, ours) = key.removeprefix(_KEY), map(reprlib.repr, (prefill[key], decode[key]))
            return (
                f"{name} must be the same on both servers, and is {theirs} for prefill and {ours} for decode"
            )
    return None
