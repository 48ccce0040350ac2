"""What a probe has found at each prompt length, as data and as a drawing."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.console import Console

from kv_patches.cli.pairs import trials
from kv_patches.cli.pairs.pulls import PullEvidence
from kv_patches.cli.pairs.servers import ServerIdentity
from kv_patches.cli.pairs.trials import LengthTrial

SOUND, UNCHECKED, FAILED = "sound", "unchecked", "failed"
_WIDTH = 32
_DRAWN = {SOUND: ("=", "green"), UNCHECKED: (".", "yellow"), FAILED: ("X", "red")}


@dataclass
class LengthReport:
    """The worst of the prompts of one length."""

    length: int
    result: str
    checked_by: str | None
    prompts: int
    failures: int
    problem: str | None
    doubt: str | None
    wrong_tokens: Sequence[tuple[int, int]]
    distance: float | None
    pull: str | None

    @classmethod
    def of(cls, alike: Sequence[LengthTrial], tolerance: float) -> "LengthReport":
        worst = max(alike, key=lambda each: (bool(each.problem(tolerance)), bool(each.doubt(tolerance))))
        problem, doubt = worst.problem(tolerance), worst.doubt(tolerance)
        return cls(
            worst.length,
            FAILED if problem else UNCHECKED if doubt else SOUND,
            None if worst.error else "log-probabilities" if worst.comparison else "checksum",
            len(alike),
            sum(bool(each.problem(tolerance)) for each in alike),
            problem,
            doubt,
            worst.verdict.tokens if worst.verdict else (),
            worst.comparison.distance if worst.comparison else None,
            worst.pulled and worst.pulled.value,
        )

    def line(self) -> str:
        """The bar stands for the prompt, from its first token to its last."""
        cells = [_DRAWN[SOUND if self.wrong_tokens else self.result][0]] * _WIDTH
        for start, end in self.wrong_tokens:
            for cell in range(
                max(0, start * _WIDTH // self.length), min(_WIDTH, -(-end * _WIDTH // self.length))
            ):
                cells[cell] = _DRAWN[FAILED][0]
        words = f"sound, by {self.checked_by}" if self.result == SOUND else self.result
        count = f" {self.failures} of {self.prompts}" if self.failures and self.prompts > 1 else ""
        return f"{self.length:>7} tokens  {''.join(cells)}  {words}{count}"


@dataclass
class ProbeReport:
    ok: bool = False
    summary: str = ""
    failing_lengths: list[int] = field(default_factory=list)
    unchecked_lengths: list[int] = field(default_factory=list)
    prefill: ServerIdentity | None = None
    decode: ServerIdentity | None = None
    model: str | None = None
    requests: int = 0
    noise: float | None = None
    tolerance: float | None = None
    prompts: list[LengthReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def judge(self, made: Sequence[LengthTrial]) -> None:
        self.noise, self.tolerance = trials.noise_and_tolerance(made) or (None, None)
        self.prompts = [
            LengthReport.of([each for each in made if each.length == length], self.tolerance or 0)
            for length in sorted({each.length for each in made})
        ]
        sound, unchecked, failed = (
            [each for each in self.prompts if each.result == result] for result in (SOUND, UNCHECKED, FAILED)
        )
        self.failing_lengths = [each.length for each in failed]
        self.unchecked_lengths = [each.length for each in unchecked]
        self.ok = bool(sound) and not failed
        if failed:
            others = f" It also fails at {_listed(failed[1:])}." if failed[1:] else ""
            self.summary = (
                f"The pair fails at a prompt length of {failed[0].length}: {failed[0].problem}.{others}"
            )
        elif sound:
            rest = f", and unchecked at {len(unchecked)}" if unchecked else ""
            self.summary = (
                f"The pair is sound at {len(sound)} prompt lengths{rest}, in {self.requests} requests."
            )
        elif unchecked:
            self.summary = f"The pair could not be checked: {unchecked[0].doubt}."
        self._add_notes(made, unchecked)

    def _add_notes(self, made: Sequence[LengthTrial], unchecked: Sequence[LengthReport]) -> None:
        for doubt in dict.fromkeys(each.doubt for each in unchecked):
            self.notes.append(
                f"At {_listed([each for each in unchecked if each.doubt == doubt])} tokens, {doubt}"
            )
        if reasons := sorted({each.verdict.reason for each in made if each.verdict and each.verdict.reason}):
            self.notes.append(f"The checksum left some loads unchecked: {', '.join(reasons)}")
        if likely := sum(each.pulled is PullEvidence.LIKELY for each in made):
            self.notes.append(f"Other traffic kept {likely} of the pulls from being told apart")

    def draw(self, out: Console) -> None:
        for each in self.prompts:
            out.print(each.line(), style=_DRAWN[each.result][1])
        if self.tolerance:
            out.print(f"\nThe prefill server differs from itself by up to {self.noise:.2g}.", end=" ")
            out.print(f"The tolerance is {self.tolerance:.2g}.")


def _listed(reports: Sequence[LengthReport]) -> str:
    return ", ".join(str(each.length) for each in reports)
