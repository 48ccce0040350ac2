"""What one run of a reproduction showed, and what a pair of runs says about a patch."""

from dataclasses import dataclass
from enum import Enum

from kv_patches.runtime.assessment import Assessment, State


class Result(str, Enum):
    OK = "ok"
    FAULT = "fault"
    SKIPPED = "skipped"
    ERROR = "error"


@dataclass(frozen=True)
class Outcome:
    result: Result
    detail: str


class Verdict(str, Enum):
    FIXED = "fixed"
    NOT_NEEDED = "not needed"
    NOT_REPRODUCED = "not reproduced"
    """The patch applies, but the build is right without it too."""
    REMAINS = "fault remains"
    ERROR = "error"
    NOT_CHECKED = "not checked"


_FEATURE = {
    Verdict.FIXED: "feature added",
    Verdict.REMAINS: "feature missing",
    Verdict.NOT_REPRODUCED: "feature already there",
}
_SPEED_UP = {
    Verdict.FIXED: "speed-up gained",
    Verdict.REMAINS: "speed-up missing",
    Verdict.NOT_REPRODUCED: "speed-up already there",
}
WORDS = {"worker.observer": _FEATURE, "omni.standalone": _FEATURE, "omni.spinning-sender": _SPEED_UP}
"""What a verdict is called where the patch mends no fault."""


@dataclass(frozen=True)
class Check:
    assessment: Assessment
    off: Outcome | None = None
    on: Outcome | None = None

    @property
    def verdict(self) -> Verdict:
        if self.off is None or self.on is None:
            return Verdict.NOT_CHECKED
        off, on, state = self.off.result, self.on.result, self.assessment.state
        if on is Result.FAULT:
            return Verdict.REMAINS
        if on is Result.OK and off is Result.FAULT:
            return Verdict.FIXED
        if on is Result.OK and off is Result.OK:
            return Verdict.NOT_NEEDED if state is State.NOT_NEEDED else Verdict.NOT_REPRODUCED
        if on is Result.SKIPPED or (state is State.NOT_NEEDED and off is on):
            return Verdict.NOT_CHECKED
        return Verdict.ERROR

    @property
    def words(self) -> str:
        """The verdict as a person is told it."""
        return WORDS.get(self.assessment.patch.name, {}).get(self.verdict, self.verdict.value)

    @property
    def failed(self) -> bool:
        return self.verdict in (Verdict.REMAINS, Verdict.ERROR) or self.assessment.state is State.INCOMPATIBLE
