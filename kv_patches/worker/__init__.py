"""What each rank reports about its transfers, and how the reports are merged."""

from kv_patches.runtime import Patch
from kv_patches.worker import ascend_reports, cpu_reports, pipeline_reports, rank_count, ray_reports

PATCHES: tuple[Patch, ...] = (
    cpu_reports.PATCH,
    pipeline_reports.PATCH,
    ascend_reports.PATCH,
    rank_count.PATCH,
    # After rank_count, so that it wraps the aggregator from outside and the stages it adds count as ranks.
    ray_reports.PATCH,
)
