"""What `kv-patches explain` says of a log line that no patch declares."""

from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import ClassVar

from kv_patches.runtime.engines import VLLM, Engine


class Category(str, Enum):
    FAULT = "fault"
    """A fault of the engine that a patch mends."""
    UNFIXED = "unfixed"
    SETUP = "setup"
    OUTAGE = "outage"
    REPORT = "report"


class Depth(IntEnum):
    """How much a line says of why something failed. It is left out if one that says more is near it."""

    AFTERMATH = 0
    """It follows a failed transfer. If a patch declares it, the patch mends what follows, and no more."""
    FAILURE = 1
    """It says only that a transfer failed."""
    CODE = 2
    """An error code that has several causes."""
    CAUSE = 3


@dataclass(frozen=True)
class Diagnosis:
    kind: ClassVar[Category]

    symptom: str
    cause: str
    advice: str
    """What an operator can do."""
    messages: tuple[str, ...]
    """As a patch's: parts of a line, in which `...` stands for any text.

    One part should have 15 characters or more, or every chunk of a log has to be searched for it.
    """
    connector: str | None = None
    engine: Engine = VLLM
    releases: str = ""
    """The releases of vLLM on which the line means this, such as "<0.24"."""
    depth: Depth | None = Depth.CAUSE
    """None for a line that neither explains its neighbours nor is explained by them."""
    replaces: str = ""
    """A patch's message that does not mean that patch's fault when it is near this one."""
    is_hint: bool = False
    """Healthy servers log it too, so a log that has a start-up shows it only beside another error."""
    is_fallback: bool = False
    """It takes only the lines that nothing else matches."""
    patch: str | None = None
    """The patch that it concerns."""

    @property
    def connectors(self) -> tuple[str, ...]:
        return (self.connector,) if self.connector else ()


class Unfixed(Diagnosis):
    """A fault of the engine or of a library, which no patch mends."""

    kind = Category.UNFIXED


class SetUp(Diagnosis):
    """Something is missing from the host, or wrong in the config."""

    kind = Category.SETUP


class Outage(Diagnosis):
    """A peer or the network has failed."""

    kind = Category.OUTAGE


@dataclass(frozen=True)
class OwnLine(Diagnosis):
    """A warning or an error of this package."""

    kind = Category.REPORT
    depth: Depth | None = None


class Observation(OwnLine):
    """The package has seen a fault whose `patch` is not on."""

    kind = Category.FAULT
