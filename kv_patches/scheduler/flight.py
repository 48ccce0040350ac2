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
from enum import IntEnum

from kv_patches.engine.protocols import SchedulerOutput


class Fate(IntEnum):
    """What becomes of a stale output. A fate can only change to a later one in this list."""

    KEEP = 1
    DROP = 2
    ORPHAN = 3


class Flight:
    def __init__(self) -> None:
        self.steps: deque[SchedulerOutput] = deque()
        self.stale: dict[int, dict[str, Fate]] = {}
        """By the `id` of a step's batch, and then by request id. Only stale outputs are in it."""

    def launch(self, batch: SchedulerOutput) -> None:
        if batch.num_scheduled_tokens:
            self.steps.append(batch)

    def has(self, batch: SchedulerOutput) -> bool:
        return any(step is batch for step in self.steps)

    def land(self, batch: SchedulerOutput) -> dict[str, Fate]:
        """Forgets the batch and any before it. Gives the fates of its stale outputs."""
        steps = self.steps
        if not (steps and (steps[0] is batch or self.has(batch))):
            return {}
        while (step := steps.popleft()) is not batch:
            self.stale.pop(id(step), None)
        return self.stale.pop(id(batch), {})

    def mark(self, request_id: str, fate: Fate) -> None:
        """Makes all of the request's output in flight stale."""
        for step in self.steps:
            if request_id in step.num_scheduled_tokens:
                fates = self.stale.setdefault(id(step), {})
                fates[request_id] = max(fate, fates.get(request_id, fate))

    def kept(self) -> set[str]:
        """The requests that wait for a kept output."""
        return {name for fates in self.stale.values() for name in fates if fates[name] is Fate.KEEP}

    def awaits(self, request_id: str) -> bool:
        return any(fates.get(request_id) is Fate.KEEP for fates in self.stale.values())

    def carries(self, request_id: str) -> bool:
        return any(request_id in step.num_scheduled_tokens for step in self.steps)
