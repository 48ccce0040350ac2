"""The engines' own tests that a patch makes fail, each with the reason."""

from typing import NamedTuple


class Difference(NamedTuple):
    tests: str
    """A pattern for their names."""
    patches: tuple[str, ...]
    reason: str


DIFFERENCES = (
    Difference(
        r"test_(bidirectional_kv_transfer|remote_prefill_lifecycle)::"
        r"|test_nixl_connector::test_(basic_interface|prompt_less_than_block_size|abort_immediately)"
        r"|test_nixl_wins_load_over_cpu_offload",
        ("worker.nixl-parameters",),
        "their made-up hand-offs are malformed or do not fit the prompt, which is then computed locally",
    ),
    Difference(
        r"offloading_connector\.test_scheduler.*::test_.*(sliding_window|swa_|sw_store)",
        ("worker.offloading-saves",),
        "they script a method of a mock after the patch has wrapped it",
    ),
    Difference(
        r"test_bootstrap_server$",
        ("worker.mooncake-startup",),
        "a worker may repeat its registration",
    ),
    Difference(
        r"test_build_transfer_params_separates_prefill_pp_layers$",
        ("worker.mooncake-layouts",),
        "its worker was never initialised",
    ),
    Difference(
        r"test_sync_recompute_blocks_not_freed_for_running_requests$",
        ("worker.failed-loads",),
        "under async scheduling the request is preempted, and resumes a step later",
    ),
    Difference(
        r"TestKVCacheTaskTracker::test_(retrieve_expired_requests|update_done_task_count)$",
        ("worker.ascend-leases",),
        "a rank times a hand-off by its own clock",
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
