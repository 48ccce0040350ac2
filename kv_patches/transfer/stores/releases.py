"""The forms that both stores' jobs and threads have had."""

from typing import Any

from kv_patches.transfer.stores.protocols import StoreJob, StoreScheduler, Tables, TransferThread

JOB_SEAMS = (
    *(f"ReqMeta.{name}" for name in ("req_id", "can_save", "token_len_chunk", "load_spec")),
    "ReqMeta.block_ids_by_group | ReqMeta.block_ids",
)
STATE_PUTS = ("partial_tail_offloads", "boundary_puts")
"""A job's puts of Mamba states, beside those of its tokens."""


def save_nothing(job: StoreJob) -> None:
    """The thread still gets the job, since the scheduler may hold blocks until it is reported."""
    job.token_len_chunk = 0
    vars(job).update({name: None for name in STATE_PUTS if name in vars(job)})


def tables_of(job: StoreJob) -> Tables:
    """The job's blocks for each cache group. The first releases have one group, and a flat list."""
    blocks = vars(job).get("block_ids_by_group", job.block_ids)
    return [blocks] if blocks and isinstance(blocks[0], int) else blocks


def set_tables(job: StoreJob, tables: Tables) -> None:
    if hasattr(job, "block_ids_by_group"):
        job.block_ids_by_group = list(tables)
    else:
        job.block_ids = tuple(tables) if isinstance(job.block_ids, tuple) else tables[0]


def cache_layout(thread: TransferThread) -> Any:
    """The thread's `ChunkedTokenDatabase`. Where each cache group has one, they have the same addresses."""
    return vars(thread).get("token_database") or vars(thread)["token_databases"][0]


def counts_saves(thread: TransferThread) -> bool:
    """Whether the thread counts each request's open saves. Later releases report each job."""
    return hasattr(thread, "dec_stored_request")


def preempted_requests(store: StoreScheduler) -> set[str] | None:
    """The store's own list of them, by which the releases that have one tell that a request resumes."""
    return getattr(store, "_preempted_req_ids", None)


def moves_layers(half: object) -> bool:
    """Whether a half of the connector moves KV layer by layer, which only vllm-ascend's can."""
    return bool(getattr(half, "use_layerwise", False))


def has_failed_loads(report: Any) -> bool:
    """Whether a `KVConnectorOutput` names failed blocks, or failed requests as it can from vLLM 0.30."""
    return bool(report.invalid_block_ids or getattr(report, "failed_recving", None))


def forbids_hits(request: object) -> bool:
    """As for prompt logprobs. Where a request lacks this field, the scheduler itself declines the hit."""
    return bool(getattr(request, "skip_reading_prefix_cache", False))
