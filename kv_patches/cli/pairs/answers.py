"""Greedy completions, and how far apart two of them are."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from kv_patches.cli.pairs.client import RequestFailed

TOKENS = 8
GREEDY: dict[str, object] = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
WITH_LOGPROBS = GREEDY | {
    "logprobs": 5,
    "return_tokens_as_token_ids": True,
    # A model's generation config could set it, and it would make an answer depend on where the prompt ends.
    "repetition_penalty": 1,
}
_LOWEST = -100.0
"""vLLM gives -9999 for a token that cannot come."""


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    top: list[dict[str, float]]
    """The log-probabilities of the likeliest tokens, at each position."""
    cached_tokens: int | None = None
    """Only a server with --enable-prompt-tokens-details gives it."""

    @classmethod
    def of(cls, body: Any) -> "Completion":
        try:
            logprobs = body["choices"][0]["logprobs"]
            tokens = [int(token.removeprefix("token_id:")) for token in logprobs["tokens"]]
            top = [{token: _clamped(each[token]) for token in each} for each in logprobs["top_logprobs"]]
            cached = ((body.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens")
            if len(tokens) == len(top) > 1 and all(top):
                return cls(tokens, top, cached and int(cached))
        except (LookupError, TypeError, ValueError, AttributeError):
            pass
        raise RequestFailed(f"an answer lacks log-probabilities: {str(body)[:300]}")

    def after_first(self) -> "Completion":
        return Completion(self.tokens[1:], self.top[1:])

    def rounding_step(self) -> float:
        """What the server's logits are multiples of, such as 1/16 in bfloat16. 0 if it is too fine to see."""
        return statistics.median(_step_of(list(each.values())) for each in self.top)

    def distance(self, other: "Completion") -> float:
        """The mean gap in log-probability, up to the first position at which they chose different tokens.

        Later positions follow different text. A token that only one of them lists is at most as likely
        in the other as the last one there, so a near tie costs next to nothing.
        """
        gaps = []
        for mine, theirs, one, two in zip(self.tokens, other.tokens, self.top, other.top, strict=False):
            gaps += [abs(one[token] - two[token]) for token in one.keys() & two.keys()]
            for listed, short in ((one, two), (two, one)):
                gaps += [
                    max(0, listed[token] - min(short.values())) for token in listed.keys() - short.keys()
                ]
            if mine != theirs:
                break
        return statistics.fmean(gaps)


def _step_of(logprobs: list[float]) -> float:
    gaps = [logprob - logprobs[0] for logprob in logprobs]
    steps = (2.0**-power for power in range(2, 10) if any(gaps))
    return next((step for step in steps if all(abs(math.remainder(gap, step)) < 1e-5 for gap in gaps)), 0)


def _clamped(logprob: float | None) -> float:
    return _LOWEST if logprob is None or not math.isfinite(logprob) else max(_LOWEST, logprob)
