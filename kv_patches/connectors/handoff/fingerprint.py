"""Says which prompt some KV is for, in a few bytes.

1. A fingerprint covers what decides the KV: tokens, adapter, embeddings and multimodal inputs. A cache
   salt decides only who may share it.
2. The KV must be that of all the tokens which the request loads. If that is its whole prompt, the last
   may be missing, since the server computes that one itself.
3. Multimodal inputs are known by the engine's hashes, which depend on a server's settings. They are
   compared only if both servers hash alike, and the one that loads was sent any.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kv_patches.connectors.handoff import fields

FIELD = "kv_patches_prompt"
TYPE = fields.optional(fields.map_of("as the prefill server gave it", fields.TEXT.accepts))

Fingerprint = dict[str, str]
"""For each length of prefix, in digits: `text.hashing.media`. The last two are digests, or both empty."""


class Prompt(NamedTuple):
    tokens: Sequence[int]
    adapter: str | None = None
    media: Sequence[tuple[int, str]] = ()
    """Each multimodal input's offset and hash."""
    media_hashing: str = ""
    """The settings that the hashes depend on. Empty if they say nothing of an input's content."""
    embeddings: Callable[[int, int], memoryview] | None = None
    """The bytes of the rows from one position to another."""


def offered(prompt: Prompt, length: int) -> Fingerprint:
    """Of the KV of the first `length` tokens."""
    return _take(prompt, [length])


def needed(prompt: Prompt, loaded: int) -> Fingerprint:
    """Of each KV that will do for a request which loads its first `loaded` tokens."""
    lengths = [loaded - 1, loaded] if loaded == len(prompt.tokens) else [loaded]
    return _take(prompt if prompt.media else prompt._replace(media_hashing=""), lengths)


def of_blocks(tables: Sequence[Sequence[int]]) -> Fingerprint:
    """Ties a fingerprint that passes through a router to the blocks that it came with."""
    return {"blocks": _digest(*(hashlib.sha256(array("I", table)).digest() for table in tables))}


def mismatch(offer: Fingerprint, need: Fingerprint) -> str | None:
    length = next((each for each in need if each in offer), None)
    if length is None:
        return "the KV is for a prompt of another length"
    text, _, media = need[length].partition(".")
    their_text, _, their_media = offer[length].partition(".")
    if text != their_text:
        return "the KV is for other tokens, other embeddings or another adapter"
    hashing = media.partition(".")[0]
    if hashing and their_media.startswith(hashing) and media != their_media:
        return "the KV is for other multimodal inputs"
    return None


def _take(prompt: Prompt, rising_lengths: Iterable[int]) -> Fingerprint:
    """It reads the prompt once, however many lengths there are."""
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
    inputs = sorted((int(offset), name) for offset, name in prompt.media if offset < end)
    return f"{_digest(prompt.media_hashing)}.{_digest(inputs)}"


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
