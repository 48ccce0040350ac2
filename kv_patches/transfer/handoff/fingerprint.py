"""Says which prompt some KV is for, in a few bytes.

1. A fingerprint covers what decides the KV: tokens, adapter, prompt embeddings and multimodal inputs. A
   cache salt decides only who may share it.
2. The KV must be that of all the tokens which the request loads. If that is its whole prompt, the last
   may be missing, since the server computes that one itself.
3. Multimodal inputs are known by the engine's hashes, which depend on a server's settings. An input is
   compared only if both servers hash alike, and both were sent the medium itself. Embeddings, a shape or
   bare token ids may stand in for the medium that the other server had.
4. It states the layout of its server's KV, as `layouts` has it.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from kv_patches.engine import added_fields
from kv_patches.transfer.handoff import fields, layouts

FIELD = added_fields.PROMPT
TYPE = fields.optional(fields.map_of("as the prefill server gave it", fields.TEXT.accepts))
SHAPE = "shape"
"""The form of an input that has no content, or none that the scheduler can read."""
_LISTS_MEDIA = "media"

Fingerprint = dict[str, str]
"""For each length of prefix, in digits: `text.hashing.media`. The last two are digests, or both empty.

Under `@offset` it has an `Entry` for each multimodal input, and under `media` their number. A server with
an earlier version of this package gives neither, and compares only the digest of all the inputs.
"""


class Medium(NamedTuple):
    """One multimodal input."""

    offset: int
    end: int
    """The position after its last embedding."""
    name: str
    """The engine's hash."""
    form: str = ""
    """Empty for the medium itself. Otherwise `SHAPE`, or a digest of a sample of its embeddings."""


class Entry(NamedTuple):
    """A `Medium` as a fingerprint has it. `hashing` and `name` are digests, or both empty."""

    end: int
    hashing: str
    name: str
    form: str

    def has_another_name(self, other: "Entry") -> bool:
        return bool(self.hashing) and self.hashing == other.hashing and self.name != other.name


class Prompt(NamedTuple):
    tokens: Sequence[int]
    adapter: str | None = None
    media: Sequence[Medium] = ()
    media_hashing: str = ""
    """The settings that the hashes depend on. Empty if they say nothing of an input's content."""
    embeddings: Callable[[int, int], memoryview] | None = None
    """The bytes of the rows from one position to another."""
    layout: Mapping[str, str] = MappingProxyType({})


def offered(prompt: Prompt, length: int) -> Fingerprint:
    """The fingerprint that a prefill server gives the KV of the first `length` tokens."""
    return {**_take(prompt, [length]), **listing(prompt, length), **prompt.layout}


def needed(prompt: Prompt, loaded: int) -> Fingerprint:
    """The fingerprint of each KV that will do for a request which loads its first `loaded` tokens."""
    lengths = [loaded - 1, loaded] if loaded == len(prompt.tokens) else [loaded]
    has_media = prompt.media and not any(medium.form for medium in prompt.media)
    compared = prompt if has_media else prompt._replace(media_hashing="")
    return {**_take(compared, lengths), **listing(prompt, loaded), **prompt.layout}


def listing(prompt: Prompt, length: int) -> Fingerprint:
    """The part of a fingerprint that lists the multimodal inputs among the first `length` tokens."""
    if not (prompt.media or prompt.media_hashing):
        return {}
    hashing = prompt.media_hashing and _digest(prompt.media_hashing)
    listed = {
        f"@{medium.offset}": f"{medium.end}.{hashing}.{hashing and _digest(medium.name)}.{medium.form}"
        for medium in sorted(prompt.media)
        if medium.offset < length
    }
    return {**listed, _LISTS_MEDIA: str(len(listed))}


def entries(fingerprint: Fingerprint) -> dict[int, Entry] | None:
    """Its multimodal inputs by offset. None if it does not list them, or not as `listing` does."""
    try:
        listed = {int(key[1:]): text.split(".") for key, text in fingerprint.items() if key.startswith("@")}
        found = {offset: Entry(int(end), *rest) for offset, (end, *rest) in listed.items()}
    except (TypeError, ValueError):
        return None
    return found if fingerprint.get(_LISTS_MEDIA) == str(len(found)) else None


def of_blocks(tables: Sequence[Sequence[int]]) -> Fingerprint:
    """Ties a fingerprint that passes through a router to the blocks that it came with."""
    return {"blocks": _digest(*(hashlib.sha256(array("I", table)).digest() for table in tables))}


def mismatch(offer: Fingerprint, need: Fingerprint) -> str | None:
    if reason := layouts.difference(offer, need):
        return reason
    length = next((each for each in need if each in offer and each.isdecimal()), None)
    if length is None:
        return "the KV is for a prompt of another length"
    text, _, media = need[length].partition(".")
    their_text, _, their_media = offer[length].partition(".")
    if text != their_text:
        return "the KV is for other tokens, other embeddings or another adapter"
    ours, theirs = entries(need), entries(offer)
    if ours is None or theirs is None:
        hashing = media.partition(".")[0]
        differs = bool(hashing) and their_media.startswith(hashing) and media != their_media
    else:
        differs = any(_differs(ours[at], theirs.get(at)) for at in ours if str(at) != length)
    return "the KV is for other multimodal inputs" if differs else None


def _differs(ours: Entry, theirs: Entry | None) -> bool:
    return theirs is None or (not ours.form and not theirs.form and ours.has_another_name(theirs))


def _take(prompt: Prompt, rising_lengths: Iterable[int]) -> Fingerprint:
    """The digest of the prompt's prefix of each length. It reads the prompt only once."""
    tokens = memoryview(array("i", prompt.tokens))
    of_tokens, of_embeddings = hashlib.sha256(), hashlib.sha256()
    taken, start = {}, 0
    for end in rising_lengths:
        of_tokens.update(tokens[start:end])
        if prompt.embeddings and end > start:
            of_embeddings.update(prompt.embeddings(start, end))
        text = _digest(of_tokens.digest(), of_embeddings.digest(), prompt.adapter)
        taken[str(end)], start = f"{text}.{_of_media(prompt, end)}", end
    return taken


def _of_media(prompt: Prompt, end: int) -> str:
    if not prompt.media_hashing:
        return "."
    inputs = sorted((medium.offset, medium.name) for medium in prompt.media if medium.offset < end)
    return f"{_digest(prompt.media_hashing)}.{_digest(inputs)}"


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
