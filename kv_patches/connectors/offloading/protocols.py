"""The connector's objects, as far as the patches use them."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from kv_patches.engine.protocols import Request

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


class OffloadJob(Protocol):
    req_id: str
    is_store: bool
    pending_count: int
    failed: bool
    keys: Collection[OffloadKey]


class OffloadPlanner(Protocol):
    """The connector's half in the scheduler."""

    config: Any
    manager: Any
    _req_status: dict[str, OffloadState]
    _current_batch_load_jobs: dict[int, OffloadJob]
    _current_batch_jobs_to_flush: set[int]
    _current_batch_allocated_block_ids: set[int]


class OffloadWorker(Protocol):
    worker: Any
    """What the spec gives it to copy with."""
    _unsubmitted_store_jobs: list[tuple[int, object]]
    """Each is a job id, a source and a target."""

    def handle_preemptions(self, preempted_req_ids: set[str]) -> None: ...


class OffloadConnector(Protocol):
    connector_scheduler: OffloadPlanner
    connector_worker: OffloadWorker
