"""A store connector's objects, as far as the patches use them."""

from collections.abc import Sequence
from typing import Protocol

Tables = Sequence[list[int]]
"""A request's blocks in each cache group."""


class LoadSpec(Protocol):
    vllm_cached_tokens: int
    can_load: bool


class StoreJob(Protocol):
    """The connector's `ReqMeta`: a load, a save, or both."""

    req_id: str
    can_save: bool | None
    token_len_chunk: int
    load_spec: LoadSpec | None
    block_ids: Tables | list[int]


class StoreMetadata(Protocol):
    requests: list[StoreJob]
    preempted_req_ids: set[str]


JOB_SEAMS = (
    *(f"ReqMeta.{name}" for name in ("req_id", "can_save", "token_len_chunk", "load_spec")),
    "ReqMeta.block_ids_by_group | ReqMeta.block_ids",
)


def tables_of(job: StoreJob) -> Tables:
    """The job's blocks for each cache group. The first releases have one group, and a flat list."""
    blocks = vars(job).get("block_ids_by_group", job.block_ids)
    return [blocks] if blocks and isinstance(blocks[0], int) else blocks


def set_tables(job: StoreJob, tables: Tables) -> None:
    if "block_ids_by_group" in vars(job):
        vars(job)["block_ids_by_group"] = list(tables)
    else:
        job.block_ids = tuple(tables) if isinstance(job.block_ids, tuple) else tables[0]
