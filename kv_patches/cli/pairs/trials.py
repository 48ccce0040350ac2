"""Sends a prompt through the pair, and finds out whether its KV arrived whole.

A pair with the package gives the checksum's verdict. For any other load, the pair's log-probabilities are
compared with those of the prefill server alone:

1. Answers differ a little with the batch and the kernel. To measure that, the prefill server is also given
   the prompt with its own first token added, and must continue as before: that token now goes through the
   prefill path, where it went through the decode path. A pair makes the opposite change. A server can agree
   with itself exactly and still round unlike its peer, so the step of its logits is allowed too.
2. To measure what a fault would do, it is given the prompt with one block changed. If that hardly moves
   the answer, the length is unchecked.

No prompt is sent twice, or a block that a load leaves out could still have the right KV.
"""

import contextlib
import random
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kv_patches.cli.pairs import answers, pulls
from kv_patches.cli.pairs.answers import Completion
from kv_patches.cli.pairs.client import RequestFailed
from kv_patches.cli.pairs.pulls import PullEvidence
from kv_patches.cli.pairs.route import PairRoute
from kv_patches.cli.pairs.verdicts import ReportedVerdict

LONGEST_DEFAULT = 16384
_NOISE_MARGIN = 3
_SHARE_OF_A_FAULT = 0.1
_FAULT_MARGIN = 4
"""Other tokens in a block also change the KV of all later ones, so a misread block can show much less."""
_LONG_CONTEXTS = (2048, 4096)
"""DeepSeek's sparse attention reads every token up to the first, and most windows end by the second."""
_LEAST_TOLERANCE = 1e-4
_TOKENS_IN_A_BLOCK = 3
"""A block that repeats a few tokens of its own moves a trained model's answer more than a random one."""
# Large vocabularies begin with special or untrained tokens, and toy ones end early.
_VOCABULARIES = (range(1000, 2000), range(3, 100))


def boundary_lengths(
    block_sizes: Iterable[int], dcp_sizes: Iterable[int], longest: int, windows: Iterable[int] = ()
) -> list[int]:
    """Under DCP n, the ranks take turns, and a round is n blocks long."""
    sizes = set(block_sizes)
    rounds = {min(sizes) * blocks for blocks in (2, 4, 8) if min(sizes) * blocks <= LONGEST_DEFAULT}
    ends = sizes | rounds | {size * dcp for size in sizes for dcp in dcp_sizes}
    lengths = {end + step for end in ends for step in (-1, 0, 1)}
    lengths.add(min(16 * min(sizes), LONGEST_DEFAULT) + 1)
    lengths.update(context + 2 * max(sizes) + 1 for context in (*_LONG_CONTEXTS, *windows))
    return sorted({min(length, longest) for length in lengths if length > 1})


@dataclass
class Comparison:
    noise: float
    rounding_step: float
    fault_effect: float
    distance: float = 0


@dataclass
class LengthTrial:
    length: int
    verdict: ReportedVerdict | None = None
    comparison: Comparison | None = None
    pulled: PullEvidence | None = None
    error: RequestFailed | None = None

    def problem(self, tolerance: float) -> str | None:
        if self.error:
            return str(self.error)
        if self.verdict and self.verdict.result == "corrupt":
            return str(self.verdict)
        if (found := self.comparison) and found.distance > max(
            tolerance, _SHARE_OF_A_FAULT * found.fault_effect
        ):
            return f"the pair's log-probabilities are {found.distance:.2g} from the prefill server's own"
        if self.pulled is PullEvidence.FAILED:
            return "a KV load failed on the decode server, in each of two tries"
        if self.pulled is PullEvidence.NOT_PULLED:
            return "the decode server computed the prompt itself, and did not pull its KV"
        return None

    def doubt(self, tolerance: float) -> str | None:
        """Why a fault could have passed."""
        if self.pulled is PullEvidence.UNKNOWN:
            return "nothing shows that KV was pulled, as the decode server lacks vLLM's own /metrics"
        if self.comparison and self.comparison.fault_effect <= _FAULT_MARGIN * tolerance:
            return "a wrong block would hardly move the answer more than it varies anyway"
        return None


class Prober:
    """Several threads may use it at once."""

    def __init__(self, route: PairRoute, block_size: int, has_checksum: bool) -> None:
        self._route, self._block_size, self._has_checksum = route, block_size, has_checksum
        self._vocabulary = _VOCABULARIES[0]
        self._may_get_verdicts = True

    def choose_vocabulary(self) -> None:
        try:
            self._route.accepts([self._vocabulary[-1]] * 2)
        except RequestFailed as error:
            if error.status != 400:
                raise
            self._vocabulary = _VOCABULARIES[1]

    def try_length(self, length: int) -> LengthTrial:
        """An error of the prefill server alone is raised, since it says nothing about the pair."""
        trial = LengthTrial(length)
        if self._may_get_verdicts:
            with _noting_errors(trial):
                answer = self._route.through_pair(self._random_tokens(length), answers.GREEDY)
                trial.verdict = ReportedVerdict.of(answer)
                self._may_get_verdicts = self._has_checksum or trial.verdict is not None
        if trial.verdict and trial.verdict.is_exact:
            trial.pulled = PullEvidence.CONFIRMED
        elif not trial.error:
            self._compare(trial)
            if trial.pulled in (PullEvidence.LIKELY, PullEvidence.FAILED):
                self._compare(trial)
        return trial

    def _random_tokens(self, count: int) -> list[int]:
        tokens: list[int] = []
        while missing := count - len(tokens):
            few = random.sample(self._vocabulary, _TOKENS_IN_A_BLOCK)
            tokens += random.choices(few, k=min(missing, self._block_size))
        return tokens

    def _compare(self, trial: LengthTrial) -> None:
        route, size, length = self._route, self._block_size, trial.length
        prompt = self._random_tokens(length)
        own = route.alone(prompt)
        noise = own.after_first().distance(route.alone(prompt + own.tokens[:1]))
        # In the middle, which attention favours least. A decode server computes the last token itself.
        start = (length - 1) // size // 2 * size
        end = min(start + size, length - 1)
        effect = own.distance(route.alone(prompt[:start] + self._random_tokens(end - start) + prompt[end:]))
        with _noting_errors(trial):
            before = route.decode.metrics()
            answer = Completion.of(route.through_pair(prompt, answers.WITH_LOGPROBS))
            least = max(1, (length - 1) // size * size)
            trial.pulled = pulls.evidence(before, route.decode.metrics(), answer.cached_tokens, least)
            found = Comparison(noise, own.rounding_step(), effect, own.distance(answer))
            trial.comparison = max(found, trial.comparison or found, key=lambda each: each.distance)


@contextlib.contextmanager
def _noting_errors(trial: LengthTrial) -> Iterator[None]:
    try:
        yield
    except RequestFailed as error:
        if error.status in (401, 403):
            raise
        trial.error = error


def noise_and_tolerance(trials: Iterable[LengthTrial]) -> tuple[float, float] | None:
    """None if no log-probabilities were compared."""
    if not (found := [each.comparison for each in trials if each.comparison]):
        return None
    noise = max(each.noise for each in found)
    step = statistics.median(each.rounding_step for each in found)
    return noise, max(_NOISE_MARGIN * noise, step, _LEAST_TOLERANCE)
