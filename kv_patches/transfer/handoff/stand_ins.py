"""Symptom: behind a router that sends only the prefill server an image, some answers are not about it.

Cause: the decode leg has a stand-in, as NVIDIA Dynamo's has: made-up embeddings, a shape, or bare token
ids. The server computes from it whenever it lacks the KV, as after a preemption or a failed load. It also
caches the loaded KV under the stand-in's hash, where a request for another image can find it.

Rules, for a request that asks to load, with any connector:
1. An input is a stand-in unless it is the medium itself, or embeddings that the prefill server had too.
   Where the prefill server does not list its inputs, embeddings and runs of placeholder tokens are stand-ins.
2. `local_prefill` computes no position up to the end of the last stand-in.
3. Its blocks are cached under the name of the prefill server's input, or else under one that only the
   samples of this request share.
"""

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from kv_patches.engine.addresses import REQUEST
from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.runtime import VLLM, Inner, Patch, Side, activity, members, state_of
from kv_patches.scheduler.local_prefill import LocalPrefill
from kv_patches.transfer import releases
from kv_patches.transfer.handoff import fingerprint, prompts
from kv_patches.transfer.handoff.check import LOAD
from kv_patches.transfer.handoff.fingerprint import SHAPE, Entry, Fingerprint, Prompt

_PLACEHOLDER = re.compile(r"(image|video|audio|media_placeholder)_token_(id|index)")
"""The names under which a model's config gives its placeholder tokens."""

_Legs = WeakKeyDictionary[Request, "StandIns"]
_untold: WeakValueDictionary[str, _Legs] = WeakValueDictionary()
"""By `transfer_id`, the legs that were sent before their prefill server had answered."""


def _kept_by(request: Request, legs: _Legs) -> _Legs:
    """For `state_of`: an entry of `_untold` lasts as long as one of its requests."""
    return legs


class StandIns:
    def __init__(self, scheduler: Scheduler) -> None:
        self._config = config = scheduler.vllm_config
        self._ends: Any = state_of(scheduler, LocalPrefill).stand_ins
        self._hashing = prompts.media_hashing(config)
        settings = vars(config.model_config.hf_config).items()
        self._placeholders = {v for name, v in settings if _PLACEHOLDER.fullmatch(name) and type(v) is int}

    def add_request(self, add: Inner[None], request: Request) -> None:
        params = request.kv_transfer_params
        # An error for an embedding request would stop the API server.
        if isinstance(params, dict) and params.get(LOAD) and request.sampling_params is not None:
            if self._config.model_config.is_multimodal_model and isinstance(params.get("transfer_id"), str):
                state_of(request, _kept_by, _untold.setdefault(params["transfer_id"], _Legs()))[request] = (
                    self
                )
            offer = params.get(fingerprint.FIELD)
            if found := self.review(request, offer if offer and fingerprint.TYPE.accepts(offer) else {}):
                # The id of a sample is its index and the id of its parent.
                _rehash(
                    request, found, ascii((re.sub(r"^\d+_", "", request.request_id), request.arrival_time))
                )
        add(request)

    def review(self, request: Request, offer: Fingerprint) -> dict[int, Entry]:
        """Finds the stand-ins and forbids computing them. Returns what each stands for, by offset."""
        theirs = fingerprint.entries(offer)
        if not (request.mm_features or theirs or self._placeholders):
            return {}
        prompt = prompts.prompt_of(request, self._hashing)
        ours = fingerprint.entries(fingerprint.listing(prompt, len(prompt.tokens))) or {}
        doubted = self._doubted(request, ours)
        unknown = {at: Entry(ours[at].end, "", "", "") for at in doubted} | dict(self._bare_runs(prompt))
        found = {
            at: entry
            for at, entry in (theirs or {}).items()
            if at not in ours or (at in doubted and not _is_same(ours[at], entry))
        }
        # What an offer lists holds only if it is for this prompt.
        is_told = theirs is not None and (found or unknown)
        if not is_told or fingerprint.mismatch(offer, fingerprint.needed(prompt, len(prompt.tokens))):
            found = unknown
        self._ends.pop(request, None)
        if found:
            self._ends[request] = max(entry.end for entry in found.values())
        return found

    def _doubted(self, request: Request, ours: dict[int, Entry]) -> set[int]:
        """The offsets of the inputs that may not be the medium itself."""
        doubted = {at for at, entry in ours.items() if entry.form or prompts.hides_forms(self._config)}
        encoders = self._config.ec_transfer_config
        if encoders is not None and encoders.is_ec_consumer:  # It fetches the embeddings that a shape names.
            doubted -= {
                each.mm_position.offset for each in request.mm_features if releases.is_only_a_shape(each)
            }
        return doubted

    def _bare_runs(self, prompt: Prompt) -> Iterator[tuple[int, Entry]]:
        """Placeholders that belong to no input. One on its own is more likely a word that a user wrote."""
        tokens, media = prompt.tokens, sorted(prompt.media)
        starts, ends = [0, *(each.end for each in media)], [*(each.offset for each in media), len(tokens)]
        for start, end in zip(starts, ends, strict=True):
            if not self._placeholders.isdisjoint(tokens[start:end]):
                for at in range(end - 1, start, -1):
                    if tokens[at] == tokens[at - 1] and tokens[at] in self._placeholders:
                        yield at, Entry(at + 1, "", "", "")
                        break


def _is_same(ours: Entry, theirs: Entry) -> bool:
    return ours.form == theirs.form and ours.form not in ("", SHAPE) and not ours.has_another_name(theirs)


def _rehash(request: Request, found: dict[int, Entry], own_name: str) -> None:
    """Hashes the request's blocks under the real inputs' names, and not the stand-ins'."""
    names = {at: entry.hashing + entry.name or own_name for at, entry in found.items()}

    def renamed(feature: Any) -> Any:
        name = names.pop(feature.mm_position.offset, None)
        if name is None:
            return feature
        # The processor's cache goes by `mm_hash`, and the prefix cache by `identifier`.
        identifier = hashlib.sha256(f"stand-in {name}".encode()).hexdigest()
        return dataclasses.replace(
            feature, identifier=identifier, mm_hash=feature.mm_hash or feature.identifier
        )

    request.mm_features = [renamed(feature) for feature in request.mm_features]
    if names:
        request.cache_salt = hashlib.sha256(ascii((request.cache_salt, names)).encode()).hexdigest()
    request.block_hashes.clear()
    request.update_block_hashes()


def learn(offers: Mapping[str, Fingerprint]) -> None:
    """Takes prefill fingerprints by `transfer_id`, from a connector that brings them with the KV."""
    for transfer_id, offer in offers.items():
        for request, server in list(_untold.pop(transfer_id, _Legs()).items()):
            server.review(request, offer)


SEAMS = (
    *members(REQUEST, "arrival_time", "cache_salt", "block_hashes", "update_block_hashes()"),
    "vllm.config.vllm:VllmConfig.ec_transfer_config",
    "vllm.config.ec_transfer:ECTransferConfig.is_ec_consumer",
    *members("vllm.config.model:ModelConfig", "hf_config", "is_multimodal_model"),
)

PATCH = Patch(
    name="worker.stand-in-media",
    symptom="A decode server answers from the stand-in that it was sent for an image, or from another's KV",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    side=Side.DECODE,
    active_if=activity.is_consumer,
)
