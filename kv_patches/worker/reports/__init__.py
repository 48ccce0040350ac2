"""What each rank reports about its transfers, and how the reports are merged."""

from kv_patches.runtime import Patch
from kv_patches.worker.reports import (
    ascend_reports,
    cpu_reports,
    multi_connector_count,
    pipeline_reports,
    rank_count,
    ray_reports,
)
from kv_patches.worker.reports.connectors import (
    ascend_hybrid_failures,
    mooncake_failures,
    mooncake_parameters,
    nixl_failures,
)

PATCHES: tuple[Patch, ...] = (
    cpu_reports.PATCH,
    pipeline_reports.PATCH,
    ascend_reports.PATCH,
    rank_count.PATCH,
    # After rank_count, so that it wraps the aggregator from outside and the stages it adds count as ranks.
    ray_reports.PATCH,
    multi_connector_count.PATCH,
    mooncake_failures.PATCH,
    mooncake_parameters.PATCH,
    nixl_failures.PATCH,
    ascend_hybrid_failures.PATCH,
)
