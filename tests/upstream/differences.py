"""The engines' own tests that a patch makes fail, each with the reason."""

from typing import NamedTuple


class Difference(NamedTuple):
    tests: str
    """A pattern for their names."""
    patches: tuple[str, ...]
    reason: str


DIFFERENCES = (
    Difference(
        r"test_remote_prefill_lifecycle::test_(full_block_prompt|cannot_schedule_after_recv"
        r"|pending_kv_transfers_(until_load_finishes|while_aborted_load_in_flight))$"
        r"|test_bidirectional_kv_transfer::test_remote_blocks_exceed_prompt_tokens$",
        ("worker.nixl-parameters",),
        "their hand-offs name more blocks than the prompt has, and NIXL's worker would read the wrong ones",
    ),
    Difference(
        r"offloading_connector\.test_scheduler.*::test_.*(sliding_window|swa_|sw_store)",
        ("worker.offloading-saves",),
        "they script a method of a mock after the patch has wrapped it",
    ),
    Difference(
        r"test_bootstrap_server$",
        ("worker.mooncake-startup",),
        "a worker that retries its registration, with the same ranks and address, is accepted",
    ),
    Difference(
        r"test_sync_recompute_blocks_not_freed_for_running_requests$",
        ("worker.failed-loads",),
        "under async scheduling the request is preempted, and resumes a step later",
    ),
    Difference(
        r"test_sync_load_failure_with_shared_blocks\[",
        ("worker.failed-loads",),
        "a request that shares a failed block goes back too, or it could read it before it is computed again",
    ),
    Difference(
        r"::test_(register_kv_caches_consumer|start_load_kv_puts_replicated_indexer_on_existing_transfer_port)$",
        ("dcp.block-mapping", "dcp.tp-mapping"),
        "their worker or its config lacks attributes that a real one has",
    ),
    Difference(
        r"test_sending_thread_only_puts_missing_keys$",
        ("worker.ascend-store-steps",),
        "it saves block 0, which is the null block",
    ),
)
