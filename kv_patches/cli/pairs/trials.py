"""Compares the pair's answers with the decode server's own.

Answers differ a little with the batch and the kernel. To measure that, the decode server is also given
each prompt with its own first token added, and must continue as before: that token now goes through
the prefill path, where it went through the decode path. A pair makes the opposite change. A server can
agree with itself exactly and still round unlike its peer, so the step of its logits is allowed too.

To measure what a fault would do, it is given two of the prompts with one block changed.
"""

import random
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from kv_patches.cli.pairs import pulls
from kv_patches.cli.pairs.answers import Completion
from kv_patches.cli.pairs.client import RequestFailed
from kv_patches.cli.pairs.pulls import PullEvidence
from kv_patches.cli.pairs.route import PairRoute

LONGEST_DEFAULT = 16384
_NOISE_MARGIN = 3
_SHARE_OF_A_FAULT = 0.1
_LEAST_TOLERANCE = 1e-4
_TOKENS_IN_A_BLOCK = 3
"""A block that repeats a few tokens of its own moves a trained model's answer more than a random one."""
# Large vocabularies begin with special or untrained tokens, and toy ones end early.
_VOCABULARIES = (range(1000, 2000), range(3, 100))


def boundary_lengths(block_sizes: Iterable[int], dcp_sizes: Iterable[int], longest: int) -> list[int]:
    """Under DCP n, the ranks take turns, and a round is n blocks long."""
    sizes = set(block_sizes)
    rounds = {min(sizes) * blocks for blocks in (2, 4, 8) if min(sizes) * blocks <= LONGEST_DEFAULT}
    ends = sizes | rounds | {size * dcp for size in sizes for dcp in dcp_sizes}
    lengths = {end + step for end in ends for step in (-1, 0, 1)}
    lengths.add(min(16 * min(sizes), LONGEST_DEFAULT) + 1)
    return sorted({min(length, longest) for length in lengths if length > 1})


@dataclass
class LengthTrial:
    length: int
    noise: float
    rounding_step: float
    distance: float | None = None
    pulled: PullEvidence | None = None
    error: str | None = None

    def problem(self, tolerance: float) -> str | None:
        if self.error:
            return self.error
        if self.distance is not None and self.distance > tolerance:
            return f"the pair's log-probabilities are {self.distance:.2g} from the decode server's own"
        if self.pulled is PullEvidence.FAILED:
            return "a KV load failed on the decode server, in each of two tries"
        if self.pulled is PullEvidence.NOT_PULLED:
            return "the decode server computed the prompt itself, and did not pull its KV"
        return None


class Prober:
    def __init__(self, route: PairRoute, block_size: int) -> None:
        self._route, self._block_size = route, block_size
        self._vocabulary = _VOCABULARIES[0]
        self.trials: list[LengthTrial] = []
        self.fault_effects: dict[int, float] = {}
        """By prompt length: how far one changed block moves the answer."""

    def choose_vocabulary(self) -> None:
        try:
            self._route.alone([self._vocabulary[-1]] * 2)
        except RequestFailed as error:
            if error.status != 400:
                raise
            self._vocabulary = _VOCABULARIES[1]

    def try_length(self, length: int, measure_fault: bool) -> LengthTrial:
        """An error of the decode server alone is raised, since it says nothing about the pair."""
        generator = random.Random(length)
        prompt = self._random_tokens(generator, length)
        own = self._route.alone(prompt)
        noise = own.after_first().distance(self._route.alone(prompt + own.tokens[:1]))
        trial = LengthTrial(length, noise, own.rounding_step())
        if measure_fault:
            # In the middle, which attention favours least. A decode server computes the last token itself.
            start = (length - 1) // self._block_size // 2 * self._block_size
            end, changed = min(start + self._block_size, length - 1), prompt.copy()
            changed[start:end] = self._random_tokens(generator, end - start)
            self.fault_effects[length] = own.distance(self._route.alone(changed))
        self.trials.append(trial)
        try:
            self._try_pair(trial, prompt, own)
            if trial.pulled in (PullEvidence.LIKELY, PullEvidence.FAILED):
                self._try_pair(trial, prompt, own)
        except RequestFailed as error:
            trial.error = str(error)
        return trial

    def _random_tokens(self, generator: random.Random, count: int) -> list[int]:
        tokens: list[int] = []
        while missing := count - len(tokens):
            few = generator.sample(self._vocabulary, _TOKENS_IN_A_BLOCK)
            tokens += generator.choices(few, k=min(missing, self._block_size))
        return tokens

    def _try_pair(self, trial: LengthTrial, prompt: list[int], own: Completion) -> None:
        before = self._route.decode.metrics()
        answer = self._route.through_pair(prompt)
        least = max(1, (len(prompt) - 1) // self._block_size * self._block_size)
        trial.pulled = pulls.evidence(before, self._route.decode.metrics(), answer.cached_tokens, least)
        trial.distance = max(trial.distance or 0, own.distance(answer))

    @property
    def noise(self) -> float:
        return max((trial.noise for trial in self.trials), default=0)

    @property
    def tolerance(self) -> float:
        least_fault = min(self.fault_effects.values(), default=0)
        step = statistics.median([trial.rounding_step for trial in self.trials] or [0])
        return max(_NOISE_MARGIN * self.noise, step, _SHARE_OF_A_FAULT * least_fault, _LEAST_TOLERANCE)
