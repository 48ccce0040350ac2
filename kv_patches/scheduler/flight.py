"""The steps that are scheduled and whose output has not come back. `tracker` connects it to vLLM.

Steps land in the order in which they were launched. A request's share of a step is *stale* once
the request has lost the state that the step was planned on. Then:

1. Each stale share has one fate.
2. A kept share can still be dropped. A dropped one is never kept again, since its position may
   have been sampled anew.
3. A share belongs to the request that it was scheduled for. Once that request's id has passed to
   another, the share is an orphan, and nothing that happens to the newcomer touches it.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any


class Fate(IntEnum):
    """A share's fate only ever moves down this list."""

    KEEP = 1
    DROP = 2
    ORPHAN = 3


@dataclass(slots=True)
class Step:
    batch: Any
    """The engine's `SchedulerOutput`."""
    fates: dict[str, Fate] = field(default_factory=dict)
    """By request id, for the stale shares alone."""


class Flight:
    def __init__(self) -> None:
        self.steps: deque[Step] = deque()
        self.has_stale = False

    def launch(self, batch: Any) -> None:
        if batch.num_scheduled_tokens:
            self.steps.append(Step(batch))

    def find(self, batch: Any) -> Step | None:
        for step in self.steps:
            if step.batch is batch:
                return step
        return None

    def land(self, batch: Any) -> Step | None:
        """Forgets the batch and any before it. None for a batch that had no request."""
        step = self.find(batch)
        if step is not None:
            while self.steps.popleft() is not step:
                pass
            self.has_stale = self.has_stale and any(other.fates for other in self.steps)
        return step

    def mark(self, request_id: str, fate: Fate) -> None:
        """Makes all of the request's shares in flight stale."""
        for step in self.steps:
            if request_id in step.batch.num_scheduled_tokens:
                step.fates[request_id] = max(fate, step.fates.get(request_id, fate))
                self.has_stale = True

    def kept(self) -> set[str]:
        """The requests that wait for a kept share."""
        return {name for step in self.steps for name, fate in step.fates.items() if fate is Fate.KEEP}

    def awaits(self, request_id: str) -> bool:
        return any(step.fates.get(request_id) is Fate.KEEP for step in self.steps)

    def carries(self, request_id: str) -> bool:
        return any(request_id in step.batch.num_scheduled_tokens for step in self.steps)
