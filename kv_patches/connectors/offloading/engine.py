"""The connector's objects as far as the patches use them, and the forms that it has had.

Up to 0.19 it keeps a dictionary for each kind of state, and from 0.20 one object for each request.
Up to 0.20 the workers report by request, and from 0.21 by job.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from kv_patches.engine.protocols import Request
from kv_patches.runtime import defines
from kv_patches.scheduler.releases import CONNECTORS

MODULE = f"{CONNECTORS}.offloading_connector"
CONNECTOR = f"{MODULE}:OffloadingConnector"
PLANNER = f"{MODULE}:OffloadingConnectorScheduler"
WORKER = f"{MODULE}:OffloadingConnectorWorker"
STATES = f"{CONNECTORS}.offloading.scheduler"
COMMON = f"{CONNECTORS}.offloading.common"

BY_DICTIONARIES = defines(f"{PLANNER}._request_block_ids")
BY_REQUEST = defines(f"{PLANNER}._reqs_being_stored")

JOBS_SEAM = f"{PLANNER}._jobs | {PLANNER}._job_statuses"
STATE_SEAMS = (
    f"{CONNECTOR}.connector_scheduler",
    f"{PLANNER}._req_status",
    f"{PLANNER}.config",
    f"{STATES}:SchedulerOffloadConfig.kv_group_configs",
    f"{STATES}:SchedulerOffloadConfig.blocks_per_chunk | {STATES}:SchedulerOffloadConfig.block_size_factor",
    f"{STATES}:GroupOffloadConfig.group_idx",
    f"{STATES}:RequestOffloadState.req",
    f"{STATES}:RequestOffloadState.group_states",
)

OffloadKey = bytes


class OffloadGroupState(Protocol):
    offload_keys: list[OffloadKey]
    """One for each chunk, which is the blocks that are stored together."""
    block_ids: list[int]
    """The connector's own copy of the block table. It only grows."""


class OffloadState(Protocol):
    req: Request
    req_context: object
    group_states: Sequence[OffloadGroupState]
    max_offload_tokens: int | None
    transfer_jobs: set[int]
    finished_signaled: bool


class OffloadGroupConfig(Protocol):
    group_idx: int


class OffloadConfig(Protocol):
    kv_group_configs: Sequence[OffloadGroupConfig]


class OffloadJob(Protocol):
    req_id: str
    is_store: bool
    failed: bool
    keys: Collection[OffloadKey]


class OffloadManager(Protocol):
    def on_request_finished(self, req_context: object) -> None: ...


class OffloadPlanner(Protocol):
    """The connector's half in the scheduler."""

    config: OffloadConfig
    manager: OffloadManager
    _req_status: dict[str, OffloadState]
    _current_batch_load_jobs: dict[int, OffloadJob]
    _current_batch_jobs_to_flush: set[int]
    _current_batch_allocated_block_ids: set[int]


class OffloadCopier(Protocol):
    """What the spec gives the worker to copy with."""

    def wait(self, job_ids: set[int]) -> None: ...


class OffloadWorker(Protocol):
    worker: OffloadCopier
    _unsubmitted_store_jobs: list[tuple[int, object]]
    """Each is a job id, a source and a target. Up to 0.24 the last two are one pair."""

    def handle_preemptions(self, preempted_req_ids: set[str]) -> None: ...


class OffloadConnector(Protocol):
    connector_scheduler: OffloadPlanner
    connector_worker: OffloadWorker

    def build_connector_meta(self, scheduler_output: object) -> object: ...


class CopyResult(Protocol):
    job_id: int
    success: bool


@dataclass
class EndedCopy:
    """A copy's result that a patch makes up, in place of the copier's."""

    job_id: int
    success: bool = True
    transfer_size: None = None
    transfer_time: None = None


def reports_by_job(planner: OffloadPlanner) -> bool:
    return not hasattr(planner, "_reqs_being_stored")


def open_jobs(planner: OffloadPlanner) -> dict[int, OffloadJob]:
    """The loads and saves under way, by job id. Only a connector that `reports_by_job` has them."""
    jobs: dict[int, OffloadJob] = getattr(planner, "_jobs" if hasattr(planner, "_jobs") else "_job_statuses")
    return jobs


def knows_allocations(planner: OffloadPlanner) -> bool:
    """Whether it notes the blocks that a step is given, and keeps saves off them, as it does from 0.23."""
    return hasattr(planner, "_current_batch_allocated_block_ids")


def blocks_per_chunk(planner: OffloadPlanner) -> int:
    name = "blocks_per_chunk" if hasattr(planner.config, "blocks_per_chunk") else "block_size_factor"
    return int(getattr(planner.config, name))


def gpu_blocks(specs: Iterable[object], is_save: bool) -> list[int]:
    """The GPU blocks that a copy reads or writes. `specs` are its source and target."""
    first, *rest = specs
    source, target = first if isinstance(first, tuple) else (first, *rest)
    return list(vars(source if is_save else target)["block_ids"].tolist())
