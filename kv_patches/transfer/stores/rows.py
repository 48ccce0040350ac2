"""The rows that both stores have, for their adapters to place."""

from collections.abc import Callable
from typing import Any

from kv_patches.engine.addresses import MANAGER, OUTPUT, REPORT, REQUEST, RUNNER_OUTPUT
from kv_patches.engine.targets import BLOCK_POOL, SCHEDULER
from kv_patches.runtime import Patch, Row, Sign, Target, members, state_of
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler.adapter import step_rows
from kv_patches.scheduler.releases import WINDOW_SEAMS
from kv_patches.transfer import saves, targets
from kv_patches.transfer.releases import has_method
from kv_patches.transfer.stores import late_puts, sending, steps
from kv_patches.transfer.stores.releases import JOB_SEAMS
from kv_patches.transfer.stores.sending import QueuedSaves
from kv_patches.transfer.stores.steps import StoreSteps
from kv_patches.transfer.stores.sync_loads import LoadingSteps

_STEP = f"{OUTPUT}:SchedulerOutput"
_MATCH = "get_num_new_matched_tokens(request, ...)"


def for_whole_hits(store: Target, rule: Callable[..., object], patch: Patch, when: Sign) -> Row:
    uses = (*WINDOW_SEAMS, *members(REQUEST, "num_tokens", "prompt_token_ids"))
    return store.each(_MATCH, steps.WholeHits.match, patch, rule=rule, uses=uses, when=when)


def for_steps(store: Target, patch: Patch) -> tuple[Row, ...]:
    """The rows that keep a store in step with the scheduler. `store` is the connector's scheduler half."""
    module = store.address.partition(":")[0]
    uses = (
        *(*WINDOW_SEAMS, SCHEDULER.seam("requests")),
        *("load_specs", "_request_trackers", "_preempted_req_ids | load_specs"),
        f"{MANAGER}.get_block_ids(request_id)",
        *members(REQUEST, "request_id", "num_computed_tokens", "num_tokens"),
        *members(_STEP, "num_scheduled_tokens", "preempted_req_ids", "make_empty()"),
        f"{REQUEST}.skip_reading_prefix_cache | {REQUEST}.skip_reading_external_kv",
    )
    of_jobs = (*JOB_SEAMS, *members("RequestTracker", "req_id", "token_len"), "LoadSpec.can_load")
    return (
        store.each(_MATCH, StoreSteps.match, patch, rule=StoreSteps, uses=uses),
        store.each("update_state_after_alloc(request, ...)", StoreSteps.admit, patch, rule=StoreSteps),
        store.each("build_connector_meta(scheduler_output)", StoreSteps.build, patch, rule=StoreSteps),
        *(
            store.each(f"{name}(request, ...)", StoreSteps.finish, patch, rule=StoreSteps, when=has)
            for name in ("request_finished", "request_finished_all_groups")
            for has in [has_method(store, name)]
        ),
        Target(f"{module}:ReqMeta").wrap("from_request_tracker(tracker, ...)", steps.make_job, patch),
        Target(module).used(patch, uses=of_jobs),
    )


def for_sending(thread: Target, *patches: Patch) -> tuple[Row, ...]:
    """The rows that track a sending thread's saves. The adapter must also pass puts to `sending.running`."""
    layout = thread.address.partition(":")[0] + ":ChunkedTokenDatabase"
    uses = (
        *("request_queue", "token_databases | token_database", "dec_stored_request | finish_store_job"),
        *members(layout, "kv_caches_base_addr", "block_len"),
    )
    counts = has_method(thread, "dec_stored_request")
    return (
        thread.each("add_request(request)", QueuedSaves.queue, *patches, rule=QueuedSaves, uses=uses),
        thread.each("_handle_request(req_meta)", QueuedSaves.run, *patches, rule=QueuedSaves),
        thread.each(
            "dec_stored_request(req_id)", QueuedSaves.count_off, *patches, rule=QueuedSaves, when=counts
        ),
    )


def for_holds(connector: Target, worker: Target, thread: Target, patch: Patch) -> tuple[Row, ...]:
    """The rows that cancel a preempted request's saves, and hold a step while a put reads its blocks."""
    uses = worker.seam("kv_send_thread"), thread.seam("delete_finished_stored_request(req_id)")
    leaf = targets.in_scheduler(connector)
    return (
        leaf.each("build_connector_meta(scheduler_output)", sending.name_preemptions, patch),
        *saves.allocation_rows(connector, patch),
        connector.each("bind_connector_metadata(connector_metadata)", sending.cancel, patch, uses=uses),
        *saves.worker_rows(connector, sending.holds_of, patch, uses=["connector_worker"]),
    )


def _has_siblings(cache: object, scheduler: Any) -> bool:
    return scheduler.connector is not cache


def for_sync_loads(
    connector: Target, patch: Patch, is_wanted: Callable[..., bool] = _has_siblings, when: Sign = ALWAYS
) -> tuple[Row, ...]:
    """The rows that tell a scheduler's `LoadingSteps` of loads, if `is_wanted(cache, scheduler)` holds."""

    def loading_steps(outer: object, scheduler: object) -> LoadingSteps | None:
        caches = targets.instances_in(outer, connector)
        return (
            state_of(scheduler, LoadingSteps) if any(is_wanted(each, scheduler) for each in caches) else None
        )

    uses = (
        f"{MANAGER}.get_block_ids(request_id)",
        *members(_STEP, "num_scheduled_tokens", "kv_connector_metadata"),
        f"{RUNNER_OUTPUT}.kv_connector_output",
        f"{REPORT}.invalid_block_ids",
        f"{REPORT}.failed_recving | {REPORT}",
    )
    admit = "update_state_after_alloc(request, blocks, num_external_tokens)"
    return (
        targets.around(connector).each(
            admit, LoadingSteps.admit, patch, rule=loading_steps, uses=uses, when=when
        ),
        *step_rows(patch, when=connector.when & when),
    )


def for_verdicts(
    connector: Target, patch: Patch, verdicts: Callable[[Any, Any], late_puts.Verdicts | None]
) -> tuple[Row, ...]:
    """The scheduler's rows of `late_puts`. `verdicts(cache, scheduler)` gives None if none are needed."""
    return (
        targets.in_scheduler(connector).each(
            "build_connector_meta(scheduler_output)",
            late_puts.Verdicts.tell_workers,
            patch,
            rule=verdicts,
            uses=[SCHEDULER.seam("needs_kv_cache_zeroing")],
        ),
        saves.pool_row(connector, verdicts, patch),
        # On any pool: the caches share this row, so it can land before a cache's verdicts have been made.
        BLOCK_POOL.each("reset_prefix_cache()", late_puts.cancel, patch, when=connector.when),
        *for_sync_loads(
            connector, patch, lambda cache, scheduler: bool(state_of(cache, verdicts, scheduler))
        ),
    )
