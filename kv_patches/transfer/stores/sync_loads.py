"""Finds the saves whose KV is computed from a synchronous load that may yet turn out to have failed.

A step runs on its synchronous loads whether or not they succeed. A failure on one rank spoils the KV of
every TP rank and of the later PP stages, and only the scheduler hears of it, when the step comes back.

1. A request is in doubt while a step that loads for it is in flight. So is one that shares its blocks.
2. A doubtful save is sound once all those steps have come back, and none has brought a failed load.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

from kv_patches.engine.protocols import Request, Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import NULL_BLOCK
from kv_patches.runtime import Inner, state_of
from kv_patches.scheduler.places import Places
from kv_patches.transfer.stores.protocols import StoreJob, Tables
from kv_patches.transfer.stores.releases import has_failed_loads, tables_of

Planned = TypeVar("Planned")


@dataclass
class LoadingStep:
    step: Any
    blocks: set[int]
    """The blocks of the requests that are in doubt because of this step."""
    is_sound: bool | None = None
    """None while it is in flight."""


def store_tables(job: StoreJob) -> Tables:
    return tables_of(job) if job.can_save else ()


class LoadingSteps:
    """The steps in flight in which any of one scheduler's connectors loads. Its caches share this."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._before_output = scheduler, state_of(scheduler, Places).before_output
        self.in_flight: list[LoadingStep] = []
        self._hits: set[str] = set()

    def admit(self, admit: Inner[None], request: Request, blocks: object, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._hits.add(request.request_id)
        admit(request, blocks, num_external_tokens)

    def plan(self, step: SchedulerOutput) -> bool:
        """A cache calls this as each step is planned. It says whether any step in flight loads."""
        if self._hits:
            # A request whose load is asynchronous sits the step out.
            loading, self._hits = self._hits & step.num_scheduled_tokens.keys(), set()
            if tables := [*chain.from_iterable(map(self._scheduler.kv_cache_manager.get_block_ids, loading))]:
                if not self.in_flight:
                    self._before_output.append(self._land)
                self.in_flight.append(LoadingStep(step, set().union(*tables)))
        return bool(self.in_flight)

    def doubtful(
        self, step: SchedulerOutput, jobs: Iterable[Planned], saved_tables: Callable[[Planned], Tables]
    ) -> Iterator[tuple[Planned, LoadingStep]]:
        """Calls `plan`, and gives each doubtful save with the last step that it depends on.

        `saved_tables` gives the block tables of a job's request, or none if the job saves nothing.
        """
        for job in jobs if self.plan(step) else ():
            blocks = set().union(*saved_tables(job)) - {NULL_BLOCK}
            if causes := [each for each in self.in_flight if not blocks.isdisjoint(each.blocks)]:
                causes[-1].blocks |= blocks
                yield job, causes[-1]

    def _land(self, step: Any, output: Any) -> Any:
        report = output.kv_connector_output
        has_failed = report and has_failed_loads(report)
        # The step may have been copied on its way here, but not its metadata.
        is_oldest = self.in_flight[0].step.kv_connector_metadata is step.kv_connector_metadata
        for _ in range(len(self.in_flight) if has_failed else is_oldest):
            self.in_flight.pop(0).is_sound = not has_failed
        if not self.in_flight:
            self._before_output.remove(self._land)
        return output
