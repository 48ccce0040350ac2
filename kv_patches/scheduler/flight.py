"""The steps that are scheduled and whose output has not come back.

Steps land in the order in which they were launched. A request's output from a step is *stale* once
the request has lost the state that the step was planned on. Then:

1. Each stale output has one fate.
2. A kept output can still be dropped. A dropped one is never kept again, since its position may
   have been sampled anew.
3. An output belongs to the request that it was scheduled for. Once that request's id has passed to
   another, the output is an orphan, and nothing that happens to the newcomer touches it.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum

from kv_patches.scheduler.protocols import SchedulerOutput


class Fate(IntEnum):
    """An output's fate only ever moves down this list."""

    KEEP = 1
    DROP = 2
    ORPHAN = 3


@dataclass(slots=True)
class Step:
    batch: SchedulerOutput
    fates: dict[str, Fate] = field(default_factory=dict)
    """By request id, for the stale outputs alone."""


class Flight:
    def __init__(self) -> None:
        self.steps: deque[Step] = deque()
        self.has_stale = False

    def launch(self, batch: SchedulerOutput) -> None:
        if batch.num_scheduled_tokens:
            self.steps.append(Step(batch))

    def find(self, batch: SchedulerOutput) -> Step | None:
        for step in self.steps:
            if step.batch is batch:
                return step
        return None

    def land(self, batch: SchedulerOutput) -> dict[str, Fate]:
        """Forgets the batch and any before it. Gives the fates of its stale outputs."""
        steps = self.steps
        if not (steps and (steps[0].batch is batch or self.find(batch))):
            return {}
        while (step := steps.popleft()).batch is not batch:
            pass
        self.has_stale = self.has_stale and any(other.fates for other in steps)
        return step.fates

    def mark(self, request_id: str, fate: Fate) -> None:
        """Makes all of the request's output in flight stale."""
        for step in self.steps:
            if request_id in step.batch.num_scheduled_tokens:
                step.fates[request_id] = max(fate, step.fates.get(request_id, fate))
                self.has_stale = True

    def kept(self) -> set[str]:
        """The requests that wait for a kept output."""
        return {name for step in self.steps for name, fate in step.fates.items() if fate is Fate.KEEP}

    def awaits(self, request_id: str) -> bool:
        return any(step.fates.get(request_id) is Fate.KEEP for step in self.steps)

    def carries(self, request_id: str) -> bool:
        return any(request_id in step.batch.num_scheduled_tokens for step in self.steps)
