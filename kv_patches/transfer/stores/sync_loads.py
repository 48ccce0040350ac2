"""Finds the saves whose KV is computed from a synchronous load that may yet turn out to have failed.

A step runs on its synchronous loads whether or not they succeed. A failure on one rank spoils the KV of
every TP rank and of the later PP stages, and only the scheduler hears of it, when the step comes back.

1. A request is in doubt while a step that loads for it is in flight. So is one that shares its blocks.
2. A doubtful save is sound once all those steps have come back, and none has brought a failed load.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Generic, Protocol, TypeVar

from kv_patches.engine.protocols import Request, Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import NULL_BLOCK
from kv_patches.runtime import members, wrap
from kv_patches.scheduler import releases
from kv_patches.transfer.stores.engine import StoreJob, tables_of

SEAMS = (
    "Scheduler.update_from_output(scheduler_output, model_runner_output)",
    f"{releases.CONNECTORS}.base:KVConnectorBase_V1"
    ".update_state_after_alloc(request, blocks, num_external_tokens)",
    f"{releases.MANAGER}.get_block_ids(request_id)",
    *members(f"{releases.OUTPUT}:SchedulerOutput", "num_scheduled_tokens", "kv_connector_metadata"),
    "vllm.v1.outputs:ModelRunnerOutput.kv_connector_output",
    "vllm.v1.outputs:KVConnectorOutput.invalid_block_ids",
    "vllm.v1.outputs:KVConnectorOutput.failed_recving | vllm.v1.outputs:KVConnectorOutput",
)


Planned = TypeVar("Planned")
Listed = TypeVar("Listed", covariant=True)


class _PlannedJobs(Protocol[Listed]):
    @property
    def requests(self) -> Sequence[Listed]: ...


class _FailedBlocks(Protocol):
    invalid_block_ids: set[int]


class _StepOutput(Protocol):
    kv_connector_output: _FailedBlocks | None


@dataclass
class LoadingStep:
    step: SchedulerOutput
    blocks: set[int] = field(default_factory=set)
    """The blocks of the requests that are in doubt because of this step."""
    is_sound: bool | None = None
    """None while it is in flight."""


def store_tables(job: StoreJob) -> Iterable[Iterable[int]]:
    return tables_of(job) if job.can_save else ()


class LoadingSteps:
    """The steps in flight in which any of the scheduler's connectors loads. `connector` is the cache."""

    def __init__(self, scheduler: Scheduler, connector: object) -> None:
        self.in_flight: list[LoadingStep] = []
        self._scheduler = scheduler
        self._hits: list[str] = []
        wrap(scheduler.connector, "update_state_after_alloc", self._admit)
        wrap(connector, "build_connector_meta", self._build)
        wrap(scheduler, "update_from_output", self._land)

    def _admit(
        self, admit: Callable[..., None], request: Request, blocks: object, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            self._hits.append(request.request_id)
        admit(request, blocks, num_external_tokens)

    def _build(self, build: Callable[[SchedulerOutput], object], scheduler_output: SchedulerOutput) -> object:
        metadata, hits, self._hits = build(scheduler_output), self._hits, []
        # A request whose load is asynchronous sits the step out.
        if loading := [name for name in hits if name in scheduler_output.num_scheduled_tokens]:
            tables = chain.from_iterable(map(self._scheduler.kv_cache_manager.get_block_ids, loading))
            self.in_flight.append(LoadingStep(scheduler_output, set().union(*tables)))
        if self.in_flight:
            self._note_saves(metadata)
        return metadata

    def _note_saves(self, metadata: Any) -> None:
        """Is called with the metadata of a step that is planned while some step has a sync load."""

    def _land(
        self,
        update: Callable[..., object],
        scheduler_output: SchedulerOutput,
        model_runner_output: _StepOutput,
    ) -> object:
        if self.in_flight:
            report = model_runner_output.kv_connector_output
            if report and (report.invalid_block_ids or getattr(report, "failed_recving", None)):
                self._settle(len(self.in_flight), is_sound=False)
            # The step may have been copied on its way here, but not its metadata.
            elif _metadata(self.in_flight[0].step) is _metadata(scheduler_output):
                self._settle(1, is_sound=True)
        return update(scheduler_output, model_runner_output)

    def _settle(self, count: int, is_sound: bool) -> None:
        for each in self.in_flight[:count]:
            each.is_sound = is_sound
        del self.in_flight[:count]


class SyncLoads(LoadingSteps, Generic[Planned]):
    """Follows the saves that depend on a sync load, for a cache whose metadata lists its jobs."""

    def __init__(
        self,
        scheduler: Scheduler,
        connector: object,
        on_doubt: Callable[[Planned, LoadingStep], None],
        saved_tables: Callable[[Planned], Iterable[Iterable[int]]],
    ) -> None:
        """`on_doubt` gets each doubtful save as it is planned, with the last step that it depends on.

        `saved_tables` gives the block tables of a job's request, or none if the job saves nothing.
        """
        super().__init__(scheduler, connector)
        self._on_doubt, self._saved_tables = on_doubt, saved_tables

    def _note_saves(self, metadata: _PlannedJobs[Planned]) -> None:
        for job in metadata.requests:
            blocks = set().union(*self._saved_tables(job)) - {NULL_BLOCK}
            causes = [each for each in self.in_flight if not blocks.isdisjoint(each.blocks)]
            if causes:
                causes[-1].blocks |= blocks
                self._on_doubt(job, causes[-1])


def _metadata(step: SchedulerOutput) -> object:
    return vars(step)["kv_connector_metadata"]
