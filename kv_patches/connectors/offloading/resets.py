"""Keeps a reset of the connector's cache from leaving jobs or stale block tables behind.

1. It forgets every job, and may follow another at once.
2. Running requests are then saved again from their first chunk, so their windows get their real tables.
3. With tiers, no lookup starts a promotion until every worker has ended the jobs that the reset dropped.
   Such a job can still write to the slot that the promotion would get.
4. Up to 0.23 the tiers cannot be reset, so the call fails and changes nothing.
"""

from collections import Counter
from typing import Any

from kv_patches.connectors.offloading import releases
from kv_patches.connectors.offloading.protocols import OffloadPlanner
from kv_patches.engine.children import is_kind
from kv_patches.engine.protocols import Offer, Scheduler
from kv_patches.ranks.save_holds import NULL_BLOCK
from kv_patches.runtime import Inner, logger
from kv_patches.scheduler.releases import window_groups


def reset(inner: Inner[None], planner: OffloadPlanner) -> None:
    earlier, planner._current_batch_jobs_to_flush = planner._current_batch_jobs_to_flush, set()
    inner()
    planner._current_batch_jobs_to_flush |= earlier
    for request_id, state in list(planner._req_status.items()):
        state.transfer_jobs.clear()
        if state.req.is_finished():
            del planner._req_status[request_id]


class WindowTables:
    def __init__(self, planner: OffloadPlanner, scheduler: Scheduler) -> None:
        self._planner, self._manager = planner, scheduler.kv_cache_manager
        self._windows = window_groups(scheduler)

    def reset(self, reset: Inner[None]) -> None:
        reset()
        for request_id, state in self._planner._req_status.items():
            tables = self._manager.get_block_ids(request_id)
            for config, group in zip(self._planner.config.kv_group_configs, state.group_states, strict=True):
                if config.group_idx in self._windows:
                    true = tables[config.group_idx][: len(group.block_ids)]
                    group.block_ids[:] = true + [NULL_BLOCK] * (len(group.block_ids) - len(true))


class TierResets:
    def __init__(self, planner: OffloadPlanner) -> None:
        self._planner = planner
        self._owed: Counter[int] = Counter()
        """For each dropped job, the workers that have yet to report it."""

    def reset(self, reset: Inner[bool | None]) -> bool | None:
        if not releases.resets_tiers(self._planner):
            logger.warning("kv-patches: OffloadingConnector's tiers cannot be reset before vLLM 0.24")
            return False
        self._owed.update({at: job.pending_count for at, job in releases.open_jobs(self._planner).items()})
        return reset()

    def offer(self, match: Inner[Offer]) -> Offer:
        return (None, False) if self._owed else match()

    def take_reports(self, update: Inner[None], connector_output: Any) -> None:
        if self._owed and (report := connector_output.kv_connector_worker_meta):
            self._owed -= Counter(report.completed_jobs)
        update(connector_output)


def with_tiers(connector: Any, scheduler: Scheduler) -> TierResets | None:
    planner = connector.connector_scheduler
    return TierResets(planner) if is_kind(planner.manager, "Tiering") else None
