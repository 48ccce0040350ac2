"""Puts all of a request's identity in its block hashes, on a server whose cache or store keys by them.

1. Up to vLLM 0.30 a hash has an adapter's name and not its path, and a first block cannot tell that name from
   a salt. So the first block of a request with an adapter also gets the path.
2. Up to 0.30 a block that fills after the prompt has only the prompt's last multimodal input, and on 0.18 no
   block says where its inputs start. Each block gets all of its inputs, with their places.
3. With no prefix cache and no processor cache, media are numbered and not hashed, and every server counts
   from the same number. So each server's numbers get a suffix of its own.

A request with no adapter and no media keeps its hashes. KV events keep their `extra_keys`, as on 0.31.
"""

import sys
import uuid
from collections.abc import Callable
from typing import Any

from kv_patches.engine.addresses import REQUEST
from kv_patches.engine.children import is_kind, leaf_connectors
from kv_patches.engine.targets import ENGINE_CORE
from kv_patches.runtime import Forwarder, Inner, Patch, Row, Target, activity, members
from kv_patches.transfer.releases import HASHES_ADAPTER_PATHS

_MODULE = "vllm.v1.core.kv_cache_utils"
_KEY_BY_HASHES = (
    *("Offloading", "SimpleCPUOffload", "CPUOffloading", "RecomputeCPUOffload", "PreemptOffload"),
    *("MooncakeStore", "AscendStore"),
)
_THIS_SERVER = uuid.uuid4().hex

_ExtraKeys = tuple[tuple[object, ...] | None, int]
"""What a block's hash has beside its tokens, and the multimodal input at which the next block starts."""


class _BeingHashed(Forwarder):
    """Marks a request for `_extra_keys`, which the engine also calls for its events."""


def _extra_keys(
    inner: Inner[_ExtraKeys],
    module: object,
    request: Any,
    start_token_idx: int,
    end_token_idx: int,
    start_mm_idx: int,
) -> _ExtraKeys:
    start, end = start_token_idx, end_token_idx
    if not isinstance(request, _BeingHashed):
        return inner(request, start, end, start_mm_idx)
    keys, next_input = inner(request, start, end, max(start_mm_idx, 0))
    more: list[object] = []
    if start == 0 and request.lora_request:
        more.append(("lora_path", request.lora_request.lora_path))
    for each in request.mm_features if keys else ():
        if each.identifier in (keys or ()):  # From 0.19 it is there only in a pair with its place.
            more.append(("mm_offset", int(each.mm_position.offset) - start))
    return ((*(keys or ()), *more) if more else keys), next_input


def _number_apart(
    inner: Inner[object],
    renderer: Any,
    mm_data: object,
    mm_data_items: object,
    mm_uuid_items: object,
    mm_req_id: str,
) -> object:
    suffix = f"-{_THIS_SERVER}" if renderer.config.kv_transfer_config else ""
    return inner(mm_data, mm_data_items, mm_uuid_items, mm_req_id + suffix)


def _keys_by_hashes(core: Any) -> bool:
    leaves = leaf_connectors(core.scheduler.connector)
    return bool(core.request_block_hasher) and any(is_kind(each, *_KEY_BY_HASHES) for each in leaves)


_is_wrapped = False


def _hashing_module(core: Any) -> list[object]:
    """The module, once, if this server can have such a request. Any other hashes at stock's cost."""
    global _is_wrapped
    has_such = core.vllm_config.lora_config or core.vllm_config.model_config.is_multimodal_model
    if _is_wrapped or not (has_such and _keys_by_hashes(core)):
        return []
    _is_wrapped = True
    return [sys.modules[_MODULE]]


def rows(patch: Patch) -> tuple[Row, ...]:
    def mark_requests(core: Any) -> None:
        if _keys_by_hashes(core):
            activity.mark(patch.name)
            hasher: Callable[[Any], object] = core.request_block_hasher
            core.request_block_hasher = lambda request: hasher(
                _BeingHashed(request) if request.lora_request or request.mm_features else request
            )

    uses = ("request_block_hasher", "scheduler", *members(REQUEST, "lora_request", "mm_features"))
    extra_keys = "generate_block_hash_extra_keys(request, start_token_idx, end_token_idx, start_mm_idx)"
    numbers = "_process_mm_uuids(mm_data, mm_data_items, mm_uuid_items, mm_req_id)"
    return (
        ENGINE_CORE.built(mark_requests, patch, uses=uses, when=~HASHES_ADAPTER_PATHS),
        Target(_MODULE, ~HASHES_ADAPTER_PATHS, inside=(ENGINE_CORE, _hashing_module)).each(
            extra_keys, _extra_keys, patch
        ),
        Target("vllm.renderers.base:BaseRenderer").wrap(numbers, _number_apart, patch, uses=["config"]),
    )
