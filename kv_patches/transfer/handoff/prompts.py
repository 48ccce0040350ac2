"""Reads the engine's request as a `Prompt`."""

import hashlib
import os
from typing import Any

from kv_patches.engine.addresses import REQUEST
from kv_patches.engine.protocols import Request
from kv_patches.runtime import members
from kv_patches.transfer import releases
from kv_patches.transfer.handoff.fingerprint import SHAPE, Medium, Prompt

HandedRequest = Request
_MEDIA = "vllm.multimodal.inputs"
_EMBEDDINGS = ("image_embeds", "video_embeds", "audio_embeds")
"""The keys under which a model gets what a client has sent in place of a medium."""
_SAMPLED_ROWS = 8
SEAMS = (
    *members(REQUEST, "kv_transfer_params", "prompt_token_ids", "prompt_embeds", "all_token_ids", "status"),
    *members(REQUEST, "num_prompt_tokens", "num_computed_tokens", "max_tokens", "lora_request"),
    *members(REQUEST, "mm_features", "sampling_params"),
    *members(releases.MEDIUM, "data", "identifier", "mm_hash", "mm_position"),
    *members(releases.MEDIA_SETTINGS, "mm_processor_cache_gb", "mm_processor_kwargs", "media_io_kwargs"),
    *members(releases.MEDIA_SETTINGS, "enable_mm_embeds", "mm_processor_cache_type"),
    *members(f"{_MEDIA}:PlaceholderRange", "offset", "extract_embeds_range()"),
    f"{_MEDIA}:MultiModalFieldElem.data",
    "vllm.lora.request:LoRARequest.lora_name",
    *members("vllm.sampling_params:SamplingParams", "prompt_logprobs", "min_tokens", "max_tokens"),
    "vllm.v1.utils:tensor_data(tensor)",
)


def media_hashing(config: Any) -> str:
    """The settings that decide the hashes of media. Empty if the hashes cannot be compared."""
    import vllm

    settings = config.model_config.multimodal_config
    if settings is None or not (settings.mm_processor_cache_gb or config.cache_config.enable_prefix_caching):
        return ""
    if hides_forms(config):
        return ""
    algorithm = os.environ.get("VLLM_MM_HASHER_ALGORITHM"), releases.media_hasher(settings)
    options = settings.mm_processor_kwargs, settings.media_io_kwargs
    return repr((vllm.__version__, config.model_config.model, algorithm, options))


def hides_forms(config: Any) -> bool:
    """Whether the scheduler cannot tell embeddings from a medium, as with a shared-memory cache."""
    settings = config.model_config.multimodal_config
    is_shared = settings and settings.mm_processor_cache_gb and settings.mm_processor_cache_type == "shm"
    return bool(is_shared and settings.enable_mm_embeds)


def _medium(feature: Any) -> Medium:
    offset, name = int(feature.mm_position.offset), feature.mm_hash or feature.identifier
    end = max((int(last) + 1 for _, last in feature.mm_position.extract_embeds_range()), default=offset)
    if releases.is_only_a_shape(feature):
        return Medium(offset, end, name, SHAPE)
    data = feature.data or {}
    return Medium(
        offset, end, name, next((_sample(data[key].data) for key in _EMBEDDINGS if key in data), "")
    )


def _sample(embeddings: Any) -> str:
    """A digest of a few rows of embeddings. All are too many, and a client may choose the engine's hash."""
    import torch
    from vllm.v1.utils import tensor_data

    while isinstance(embeddings, list | tuple) and embeddings:
        embeddings = embeddings[0]
    if not isinstance(embeddings, torch.Tensor) or not embeddings.numel():
        return SHAPE
    rows = embeddings.detach().reshape(-1, *embeddings.shape[-1:])
    return hashlib.sha256(tensor_data(rows[:: -(-len(rows) // _SAMPLED_ROWS)].float().cpu())).hexdigest()[:32]


def prompt_of(request: Request, hashing: str, length: int = 0) -> Prompt:
    """The request's prompt, with as much of its answer as makes `length` tokens."""
    from vllm.v1.utils import tensor_data

    def rows(start: int, end: int) -> memoryview:
        return memoryview(tensor_data(request.prompt_embeds[start:end]))

    has_answer = length > request.num_prompt_tokens
    return Prompt(
        request.all_token_ids[:length] if has_answer else request.prompt_token_ids or (),
        request.lora_request.lora_name if request.lora_request else None,
        [_medium(each) for each in request.mm_features],
        hashing,
        None if request.prompt_embeds is None else rows,
    )


def must_be_computed(request: Request) -> bool:
    """Whether no load will do for the request: it wants prompt logprobs, or has only embeddings."""
    is_scored = request.sampling_params is not None and request.sampling_params.prompt_logprobs is not None
    return is_scored or request.prompt_token_ids is None
