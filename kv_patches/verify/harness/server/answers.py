"""What the simulated model answers when nothing is wrong. It imports no engine.

A position's *state* stands for its KV. It is a hash of the state before it, its token and its position.
Images and a LoRA adapter change the tokens that go into it, as `View` says.
"""

from collections.abc import Sequence
from typing import NamedTuple

VOCABULARY = 100
"""Sampled tokens are below it. Those above can stand for special tokens."""
END_OF_THOUGHT = VOCABULARY + 1
IMAGE_TOKEN = VOCABULARY + 2
START = 1
"""The state before the first token."""


def mix(*values: int) -> int:
    """Small enough for float32 to hold exactly."""
    return hash(values) % 8_388_593


class Image(NamedTuple):
    """It stands in a prompt as `length` times `IMAGE_TOKEN`."""

    offset: int
    length: int
    content: int
    width: int = 2
    """The tokens in a row of its grid."""

    @property
    def embeddings(self) -> list[int]:
        return [1000 + mix(self.content, index) % 100_000 for index in range(self.length)]


def mrope_positions(count: int, images: Sequence[Image]) -> list[tuple[int, ...]]:
    """Time, row and column of the first `count` tokens. Text goes on after an image's longer side."""
    starts = {image.offset: image for image in images}
    positions: list[tuple[int, ...]] = []
    at = 0
    while len(positions) < count:
        image = starts.get(len(positions))
        cells = [divmod(index, image.width) for index in range(image.length)] if image else [(0, 0)]
        positions += [(at, at + row, at + column) for row, column in cells]
        at += 1 + max(map(max, cells))
    return positions[:count]


def shift(index: int, position: Sequence[int], adapter: int) -> int:
    """What M-RoPE and an adapter add to the token at `index`. Without them it is 0."""
    lags = [index - each for each in position]
    return 128 * (1 + mix(*lags, adapter) % 9973) if adapter or any(lags) else 0


class View(NamedTuple):
    """All that decides a request's KV, beside its tokens."""

    images: tuple[Image, ...] = ()
    mrope: bool = False
    adapter: int = 0

    def of(self, tokens: Sequence[int]) -> list[int]:
        """The tokens as the layers see them, for `states`."""
        seen = list(tokens)
        for image in self.images:
            seen[image.offset : image.offset + image.length] = image.embeddings
        positions = mrope_positions(len(tokens), self.images) if self.mrope else [()] * len(tokens)
        return [seen[at] + shift(at, position, self.adapter) for at, position in enumerate(positions)]


PLAIN = View()


def states(tokens: Sequence[int]) -> list[int]:
    """`START`, and then the state after each token."""
    chain = [START]
    for position, token in enumerate(tokens):
        chain.append(mix(chain[-1], token, position))
    return chain


def rank(state: int, token: int) -> int:
    """0 for the likeliest token."""
    return (token - state) % VOCABULARY


def grammar_allows(index: int, token: int) -> bool:
    """`index` counts the tokens that the grammar has accepted."""
    return token < VOCABULARY and token % 4 != index % 4


def answer(
    prompt: Sequence[int],
    max_tokens: int,
    stops: Sequence[int] = (),
    grammar: bool = False,
    view: View = PLAIN,
) -> list[int]:
    tokens: list[int] = []
    *seen, added = view.of([*prompt, 0])
    state = states(seen)[-1]
    while len(tokens) < max_tokens and not (tokens and tokens[-1] in stops):
        token = state % VOCABULARY
        if grammar and not grammar_allows(len(tokens), token):
            token = (token + 1) % VOCABULARY
        state = mix(state, token + added, len(prompt) + len(tokens))
        tokens.append(token)
    return tokens
