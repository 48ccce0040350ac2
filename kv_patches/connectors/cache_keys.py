"""Symptom: a request is answered from the KV of another adapter, image, prompt embedding or salt.

Cause: some caches make their keys from token ids, and those do not say all that decides the KV.

Rule: where a cache's key would leave out a part of a request, the connector is shown other token ids for it.
A digest of that part is mixed into the first few ids that it bears on. A key depends on every id before it,
so the request's lookups, saves and locks all move to keys of its own. Other requests are shown as they are.
"""

import copy
import hashlib
import re
import struct
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from kv_patches.engine.protocols import Result, Scheduler, SchedulerOutput
from kv_patches.runtime import VLLM, Hook, Intervention, Patch, activity, members, own_class, state_of, wrap
from kv_patches.runtime.wrapping import Forwarder
from kv_patches.scheduler import releases
from kv_patches.transfer.handoff.prompts import HandedRequest

NAME = "worker.cache-keys"
OWN_KEYS = Intervention("own_cache_keys", "Requests that got cache keys for their adapter, media or salt")

_KEYED_BY_TOKENS = ("LMCacheMPConnector", "LMCacheConnectorV1", "HF3FSKVConnector", "ExampleConnector")
_TAKE_A_REQUEST = (
    "on_new_request",
    "get_num_new_matched_tokens",
    "update_state_after_alloc",
    "request_finished",
    "request_finished_all_groups",
    "_get_or_create_request_tracker",
)
_MIXED_IDS = 4
"""Each takes 31 bits of a digest, and so stays a positive int32."""
_NUMBERED = re.compile(r"renderer\d+-mm-\d+-")
"""With no cache for media the engine numbers them, and every server starts at the same number."""
_THIS_ENGINE = uuid.uuid4().hex


class MixedTokens(Sequence[int]):
    """Token ids, which go on growing, with `masks` applied by position."""

    def __init__(self, tokens: Sequence[int], masks: dict[int, int]) -> None:
        self._tokens, self._masks = tokens, masks

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    def __getitem__(self, index: int | slice) -> Any:
        places = range(len(self))[index]
        if isinstance(places, int):
            return self._tokens[places] ^ self._masks.get(places, 0)
        tokens = list(self._tokens[index]) if isinstance(index, slice) else []
        for place, mask in self._masks.items():
            if place in places:
                tokens[places.index(place)] ^= mask
        return tokens


class _KeyedRequest(Forwarder):
    """A request as the connector sees it. It has no media, which LMCache would write over the mixed ids."""

    mm_features = ()

    def __init__(self, request: Any, masks: dict[int, int]) -> None:
        super().__init__(request)
        self.all_token_ids = self._all_token_ids = MixedTokens(request.all_token_ids, masks)

    @property
    def prompt_token_ids(self) -> list[int]:
        return list(self.all_token_ids[: self.num_prompt_tokens])


@dataclass
class _Mixture:
    masks: dict[int, int] = field(default_factory=dict)
    media: int = 0
    """How many multimodal inputs are in `masks`. A streaming-input session can bring more."""

    def add(self, start: int, length: int, *identity: object) -> None:
        digest = hashlib.sha256(ascii((start, identity)).encode()).digest()
        for place, word in enumerate(struct.unpack(">8I", digest)[: min(length, _MIXED_IDS)], start):
            self.masks[place] = self.masks.get(place, 0) ^ (word >> 1)


def _digest_of_embeddings(request: HandedRequest) -> str | None:
    from vllm.v1.utils import tensor_data

    embeddings = request.prompt_embeds
    return None if embeddings is None else hashlib.sha256(tensor_data(embeddings)).hexdigest()


def _what_keys_hold(connector: object) -> tuple[bool, bool]:
    """Whether the connector's own keys have the salt, and whether they have the whole hash of each medium."""
    # Older versions of the package keep 16 bits of that hash.
    has_media = hasattr(sys.modules.get("lmcache.integration.vllm.utils"), "mm_hash_to_token_values")
    if releases.is_kind(connector, "LMCacheMPConnector"):
        tracker = getattr(sys.modules[type(connector).__module__], "LMCacheMPRequestTracker", None)
        fields = getattr(tracker, "__annotations__", {})
        return "cache_salt" in fields, has_media and "mm_adjusted_prompt_ids" in fields
    if releases.is_kind(connector, "LMCacheConnectorV1"):
        return False, has_media
    return False, releases.is_kind(connector, "ExampleConnector")


class CacheKeys:
    def __init__(self, scheduler: Scheduler, connector: object) -> None:
        self._requests = scheduler.requests
        self._has_salt, self._has_media = _what_keys_hold(connector)
        for method in _TAKE_A_REQUEST:
            if hasattr(connector, method):
                wrap(connector, method, self._show)
        wrap(connector, "build_connector_meta", self._show_new_requests)

    def _mix(self, request: Any) -> _Mixture:
        """What bears on the whole request."""
        mixture = _Mixture()
        adapter = request.lora_request and request.lora_request.lora_name
        identity = adapter, None if self._has_salt else request.cache_salt, _digest_of_embeddings(request)
        if any(identity):
            mixture.add(0, _MIXED_IDS, *(part or None for part in identity))
        return mixture

    def _as_shown(self, request: Any) -> Any:
        media = request.mm_features
        is_plain = not (media or request.lora_request or request.cache_salt) and request.prompt_embeds is None
        if is_plain or isinstance(request, _KeyedRequest):
            return request
        mixture = state_of(request, self._mix)
        has_good_key = self._has_media and not any(_NUMBERED.search(each.identifier) for each in media)
        if mixture.masks or not has_good_key:
            for each in media[mixture.media :]:
                engine = _THIS_ENGINE if _NUMBERED.search(each.identifier) else None
                mixture.add(int(each.mm_position.offset), each.mm_position.length, each.identifier, engine)
            mixture.media = len(media)
        if not mixture.masks:
            return request
        state_of(request, _count)
        return _KeyedRequest(request, mixture.masks)

    def _show(self, inner: Callable[[Any], Result], request: Any) -> Result:
        return inner(self._as_shown(request))

    def _show_new_requests(
        self, build: Callable[[SchedulerOutput], Result], scheduler_output: SchedulerOutput
    ) -> Result:
        """The workers get the same batch, so the connector has a copy."""
        batch: Any = scheduler_output
        for index, new in enumerate(scheduler_output.scheduled_new_reqs):
            request = self._requests[new.req_id]
            if (shown := self._as_shown(request)) is not request:
                if batch is scheduler_output:
                    batch = copy.copy(batch)
                    batch.scheduled_new_reqs = list(batch.scheduled_new_reqs)
                data = batch.scheduled_new_reqs[index] = copy.copy(batch.scheduled_new_reqs[index])
                data.prompt_token_ids, data.mm_features = shown.prompt_token_ids, []
        return build(batch)


def _count(request: HandedRequest) -> None:
    """For `state_of`, so once for each request."""
    OWN_KEYS.record("request %r", request.request_id)


def _blends(connector: object) -> bool:
    """LMCache then runs the model on the ids that it is shown."""
    config = getattr(vars(connector).get("_lmcache_engine"), "config", None)
    return bool(getattr(config, "enable_blending", False))


def _build(init: Callable[[], None], scheduler: Scheduler) -> None:
    init()
    for leaf in releases.leaf_connectors(scheduler.connector):
        if releases.is_kind(leaf, *_KEYED_BY_TOKENS) and not _blends(leaf):
            activity.mark(NAME)
            CacheKeys(scheduler, leaf)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "Scheduler"), "__init__", _build)


_SEAMS = (
    *members("Scheduler", "__init__(...)", "connector", "requests"),
    *releases.CHILDREN_SEAMS,
    *members(releases.REQUEST, "all_token_ids", "num_prompt_tokens", "prompt_embeds", "mm_features"),
    *members(releases.REQUEST, "lora_request", "cache_salt"),
    *members(f"{releases.OUTPUT}:NewRequestData", "req_id", "prompt_token_ids", "mm_features"),
    f"{releases.OUTPUT}:SchedulerOutput.scheduled_new_reqs",
    f"{releases.CONNECTOR}.build_connector_meta(scheduler_output)",
    *members("vllm.multimodal.inputs:MultiModalFeatureSpec", "identifier", "mm_position"),
    *members("vllm.multimodal.inputs:PlaceholderRange", "offset", "length"),
    "vllm.lora.request:LoRARequest.lora_name",
    "vllm.v1.utils:tensor_data(tensor)",
)

PATCH = Patch(
    name=NAME,
    symptom="With LMCache or HF3FS, a request gets the KV of another adapter, image or salt",
    upstream=releases.links("issues", 44250),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(Hook(releases.MODULE, _apply, _SEAMS),),
    active_if=activity.when_marked,
)
