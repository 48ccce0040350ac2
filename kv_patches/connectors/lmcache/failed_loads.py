"""The rule of `worker.failed-loads` for `LMCacheConnectorV1`, whose loads and saves run within one step.

A step runs on a load that has failed, and would then store what it has computed from that. So a worker
whose load has failed saves nothing in that step. The blocks are a later cache miss.
"""

from typing import Any

from kv_patches.connectors.lmcache import releases
from kv_patches.runtime import Inner
from kv_patches.transfer import saves

NAME = "worker.failed-loads"


def leave_out_saves(save: Inner[None], connector: Any) -> None:
    if releases.has_failed_load(connector):
        saves.SKIPPED.record("a step has computed from a load that failed")
        for job in connector._get_connector_metadata().requests:
            if job.save_spec:  # A `kv_producer` ignores its `can_save`.
                job.save_spec.skip_leading_tokens = len(job.token_ids)
    save()
