"""How the connectors' base class, the request and its media differ between releases, each under one name."""

import ast
from typing import Any

from kv_patches.engine.addresses import CONNECTOR, CONNECTORS, REPORT, REQUEST
from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.runtime import VLLM, Sign, Target, defines, mentions, release
from kv_patches.runtime.build import Build

BY_REQUEST = defines(f"{REPORT}.failed_recving")
"""From 0.30 a runner takes failed loads by request, from `get_transfer_results`."""
HEARS_OF_ARRIVALS = defines(f"{CONNECTOR}.on_new_request") | release(VLLM, ">=0.22")
TAKES_ONE_CACHE = defines(f"{CONNECTOR}.register_cross_layers_kv_cache") | release(VLLM, "<0.29")
SAVES_TAILS = defines(f"{CONNECTOR}.register_finished_partial_tail")
LOADS_RANGES = defines(f"{CONNECTOR}.update_state_after_alloc_for_range")

ASSERTS_NO_ALIGNED_HITS = release(VLLM, "<0.23")
"""Whether the scheduler dies of a load with `--mamba-cache-mode align`."""

ON_ALLOC = "update_state_after_alloc(request, blocks, num_external_tokens)"
_GROUPS = "request_finished_all_groups(request, block_ids)"
FINISH_GROUPS = f"{_GROUPS} | {CONNECTORS}.base:SupportsHMA.{_GROUPS}"

MEDIUM = "vllm.multimodal.inputs:MultiModalFeatureSpec"
MEDIA_SETTINGS = "vllm.config.multimodal:MultiModalConfig"
FIRST_RELEASES = {
    f"{REQUEST}.abort_immediately": release(VLLM, ">=0.21"),
    f"{MEDIA_SETTINGS}.mm_hasher_algorithm": release(VLLM, ">=0.27"),
    "vllm.v1.kv_cache_interface:KVCacheConfig.hisparse_host_num_blocks": release(VLLM, ">=0.30"),
    f"{MEDIUM}.is_metadata_only": release(VLLM, ">=0.35"),
}
"""The names that the functions below probe. Each is a seam from that release on."""

_CACHES = "vllm.v1.kv_cache_interface"
SPEC_SEAMS = (
    f"{_CACHES}:KVCacheGroupSpec.kv_cache_spec | {_CACHES}:KVCacheGroup.kv_cache_specs",
    f"{_CACHES}:AttentionSpec.dtype",
    f"{_CACHES}:MambaSpec.dtypes",
)


def _specs_by_group(cache: Any) -> list[list[Any]]:
    return [
        list(group.kv_cache_specs.values()) if hasattr(group, "kv_cache_specs") else [group.kv_cache_spec]
        for group in (cache.kv_cache_groups if cache else ())
    ]


def block_sizes(cache: Any) -> dict[int, int]:
    """The block size of each of a `KVCacheConfig`'s attention groups, by the group's index."""
    groups = enumerate(_specs_by_group(cache))
    return {at: spec.block_size for at, specs in groups for spec in specs if hasattr(spec, "dtype")}


def lookahead_of_loads(config: Any) -> int:
    """For how many draft tokens a load gets slots. Only 0.23 and 0.24 give any, and not with EAGLE."""
    from vllm import __version_tuple__

    drafts = config.speculative_config
    has_some = drafts and __version_tuple__[:2] in ((0, 23), (0, 24)) and drafts.uses_draft_model()
    return drafts.num_speculative_tokens if has_some else 0


def cache_types(cache: Any) -> tuple[set[str], set[str]]:
    """The element types of a `KVCacheConfig`'s attention layers, and those of each kind of Mamba layer."""
    specs = [spec for group in _specs_by_group(cache) for spec in group]
    states = {" and ".join(map(str, spec.dtypes)) for spec in specs if hasattr(spec, "dtypes")}
    return {str(spec.dtype) for spec in specs if hasattr(spec, "dtype")}, states


def defines_groups(connector: Target) -> Sign:
    return defines(connector.seam("request_finished_all_groups"))


def takes_groups(connector: object) -> bool:
    return hasattr(connector, "request_finished_all_groups")


def is_clean_up(request: Request) -> bool:
    """Whether this is the request by which the API server releases the hand-off of a body with no answer."""
    return getattr(request, "abort_immediately", False)


def has_host_pool(scheduler: Scheduler) -> bool:
    """Whether HiSparse keeps some of the blocks on the host."""
    return bool(getattr(vars(scheduler)["kv_cache_config"], "hisparse_host_num_blocks", None))


def media_hasher(settings: object) -> Any:
    return getattr(settings, "mm_hasher_algorithm", None)


def is_only_a_shape(feature: object) -> bool:
    """Whether a multimodal input is only a shape, which a request can send as `mm_metadata`."""
    return bool(getattr(feature, "is_metadata_only", False))


def is_cut_on_arrival(half: Target, cut: str) -> Sign:
    return mentions(f"{half.address}.on_new_request", cut)


HASHES_ADAPTER_PATHS = mentions("vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys", "lora_path")
"""From 0.31 a block hash has all of a request's identity."""


def lacks(connector: str) -> Sign:
    """Holds if vLLM's factory, which names every connector wherever its code lies, does not name this one."""

    def holds(build: Build) -> bool:
        factory = build.source.find("vllm.distributed.kv_transfer.kv_connector.factory")
        return factory is not None and repr(connector) not in ast.unparse(factory)

    return Sign(holds)


def computes_whole_prompt(request: Request) -> bool:
    name = "skip_reading_external_kv"  # from 0.34
    return bool(getattr(request, name if hasattr(request, name) else "skip_reading_prefix_cache"))


def has_method(target: Target, name: str) -> Sign:
    return defines(target.seam(name))
