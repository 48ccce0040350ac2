"""What the simulated model answers when nothing is wrong. It imports no engine.

A position's *state* stands for its KV. It is a hash of the state before it, its token and its position.
"""

from collections.abc import Sequence

VOCABULARY = 100
"""Sampled tokens are below it. Those above can stand for special tokens."""
END_OF_THOUGHT = VOCABULARY + 1
START = 1
"""The state before the first token."""


def mix(*values: int) -> int:
    """Small enough for float32 to hold exactly."""
    return hash(values) % 8_388_593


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
    prompt: Sequence[int], max_tokens: int, stops: Sequence[int] = (), grammar: bool = False
) -> list[int]:
    tokens: list[int] = []
    state = states(prompt)[-1]
    while len(tokens) < max_tokens and not (tokens and tokens[-1] in stops):
        token = state % VOCABULARY
        if grammar and not grammar_allows(len(tokens), token):
            token = (token + 1) % VOCABULARY
        state = mix(state, token, len(prompt) + len(tokens))
        tokens.append(token)
    return tokens
