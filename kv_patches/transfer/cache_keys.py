"""Gives each request keys of its own in a cache that makes its keys from token ids.

Where a cache's key would leave out a part of a request, the connector is shown other token ids for it.
A digest of that part is mixed into the first few ids that it bears on. A key depends on every id before it,
so the request's lookups, saves and locks all move to keys of its own. Other requests are shown as they are.
"""

import copy
import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kv_patches.engine.addresses import OUTPUT, REQUEST
from kv_patches.engine.protocols import Result, Scheduler, SchedulerOutput
from kv_patches.engine.targets import LEAF_CONNECTOR, SCHEDULER
from kv_patches.runtime import Forwarder, Inner, Intervention, Patch, Row, Target, members, state_of

OWN_KEYS = Intervention("own_cache_keys", "Requests that got cache keys for their adapter, media or salt")

_TAKE_A_REQUEST = (
    *("on_new_request", "get_num_new_matched_tokens", "update_state_after_alloc"),
    *("request_finished", "request_finished_all_groups", "_get_or_create_request_tracker"),
)
_MIXED_IDS = 4
"""Each takes 31 bits of a digest, and so stays a positive int32."""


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


def never_stored(request: Any) -> Any:
    """The request with a first token id that no vocabulary has, for a lookup that must miss."""
    return _KeyedRequest(request, {0: 1 << 30})


@dataclass
class _Mixture:
    masks: dict[int, int] = field(default_factory=dict)
    media: int = 0
    """How many multimodal inputs are in `masks`. A streaming-input session can bring more."""

    def add(self, start: int, length: int, *identity: object) -> None:
        digest = hashlib.sha256(ascii((start, identity)).encode()).digest()
        for place, word in enumerate(struct.unpack(">8I", digest)[: min(length, _MIXED_IDS)], start):
            self.masks[place] = self.masks.get(place, 0) ^ (word >> 1)


def _digest_of_embeddings(request: Any) -> str | None:
    from vllm.v1.utils import tensor_data

    embeddings = request.prompt_embeds
    return None if embeddings is None else hashlib.sha256(tensor_data(embeddings)).hexdigest()


class CacheKeys:
    def __init__(self, scheduler: Scheduler, has_salt: bool, has_media: bool) -> None:
        """The last two say whether the cache's own keys have the salt, and the whole hash of each medium."""
        self._requests, self._has_salt, self._has_media = scheduler.requests, has_salt, has_media

    def _mix(self, request: Any) -> _Mixture:
        """Mixes in the things that change all of a request's KV, such as its adapter."""
        mixture = _Mixture()
        adapter = request.lora_request and (request.lora_request.lora_name, request.lora_request.lora_path)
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
        if mixture.masks or not self._has_media:
            for each in media[mixture.media :]:
                mixture.add(int(each.mm_position.offset), each.mm_position.length, each.identifier)
            mixture.media = len(media)
        if not mixture.masks:
            return request
        state_of(request, _count)
        return _KeyedRequest(request, mixture.masks)

    def has_own_keys(self, request: Any) -> bool:
        return self._as_shown(request) is not request

    def show(self, inner: Inner[Result], request: Any) -> Result:
        return inner(self._as_shown(request))

    def show_new_requests(self, build: Inner[Result], scheduler_output: SchedulerOutput) -> Result:
        """Shows the connector a copy of the batch with mixed token ids. The workers get the real one."""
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


class OnlyTokenIds(CacheKeys):
    """For a store that keys by block hashes. It reads the prompt's ids, which embeddings come without."""

    def _as_shown(self, request: Any) -> Any:
        return _KeyedRequest(request, {}) if request.prompt_token_ids is None else request


def _count(request: Any) -> None:
    """For `state_of`, so once for each request."""
    OWN_KEYS.record("request %r", request.request_id)


def rows(rule: Callable[[Any, Scheduler], CacheKeys | None], patch: Patch) -> tuple[Row, ...]:
    """The rows that show a cache the mixed token ids in place of the real ones.

    `rule` is asked about each of a scheduler's connectors, which may be from any package.
    """
    uses = (
        SCHEDULER.seam("requests"),
        *members(REQUEST, "all_token_ids", "num_prompt_tokens", "prompt_embeds", "mm_features"),
        *members(REQUEST, "lora_request", "cache_salt"),
        *members(f"{OUTPUT}:NewRequestData", "req_id", "prompt_token_ids", "mm_features"),
        f"{OUTPUT}:SchedulerOutput.scheduled_new_reqs",
        *members("vllm.multimodal.inputs:MultiModalFeatureSpec", "identifier", "mm_position"),
        *members("vllm.multimodal.inputs:PlaceholderRange", "offset", "length"),
        *members("vllm.lora.request:LoRARequest", "lora_name", "lora_path"),
        "vllm.v1.utils:tensor_data(tensor)",
    )
    cache = Target(LEAF_CONNECTOR.address, inside=LEAF_CONNECTOR.inside, is_foreign=True)

    def showing(method: str) -> Row:
        return cache.each(
            method, CacheKeys.show, patch, rule=rule, only_if=lambda each: hasattr(each, method)
        )

    build = "build_connector_meta(scheduler_output)"
    return (
        LEAF_CONNECTOR.each(build, CacheKeys.show_new_requests, patch, rule=rule, uses=uses),
        *map(showing, _TAKE_A_REQUEST),
    )
