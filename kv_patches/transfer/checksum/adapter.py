"""What the checksum wraps. Each connector that it works with has `checksum_rows` first in its adapter."""

from kv_patches.engine import addresses, children
from kv_patches.engine.targets import SCHEDULER, SCHEDULERS_CONNECTOR
from kv_patches.runtime import Inner, Row, Sign, Target, members, state_of
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler.adapter import step_rows
from kv_patches.transfer.checksum import checks, rank, releases
from kv_patches.transfer.checksum.checks import PATCH, Checks
from kv_patches.transfer.checksum.rank import Summer


def worker_rows(connector: Target) -> tuple[Row, ...]:
    """The rows of a class that a runner may call. Only the outermost connector is given orders."""

    def on_ranks(seam: str, method: Inner[object], when: Sign = ALWAYS) -> Row:
        return connector.each(seam, method, PATCH, rule=rank.summer_of, when=when)

    return (
        connector.wrap("__init__(vllm_config, role, kv_cache_config)", rank.on_built, PATCH),
        on_ranks("register_kv_caches(kv_caches)", Summer.note_caches),
        on_ranks("unregister_kv_caches()", Summer.forget_caches, releases.REPLACES_CACHES),
        on_ranks("bind_connector_metadata(connector_metadata)", Summer.take_orders),
        on_ranks("get_finished(finished_req_ids)", Summer.after_finished),
        on_ranks("get_transfer_results(finished_req_ids)", Summer.after_finished, releases.BY_REQUEST),
        on_ranks("get_block_ids_with_load_errors()", Summer.report),
    )


def _mark(connector: object) -> None:
    state_of(connector, checks.can_be_checked, True)


def checksum_rows(connector: Target) -> tuple[Row, ...]:
    return connector.built(_mark, PATCH), *worker_rows(connector)


ROWS = (
    *step_rows(PATCH),
    SCHEDULERS_CONNECTOR.each(
        "update_state_after_alloc(request, blocks, num_external_tokens)",
        Checks.on_alloc,
        PATCH,
        rule=checks.checks_of,
        uses=children.CHILDREN_SEAMS,
    ),
    SCHEDULER.each(
        "_connector_finished(request)",
        Checks.on_finish,
        PATCH,
        rule=checks.checks_of,
        uses=(
            "kv_cache_config",
            f"{addresses.MANAGER}.get_block_ids(request_id)",
            f"{addresses.OUTPUT}:SchedulerOutput.kv_connector_metadata",
            *members(addresses.REPORT, "invalid_block_ids", "finished_recving"),
            *releases.SEAMS,
        ),
    ),
    *(SCHEDULER.used(PATCH, uses=[seam], when=where) for seam, where in releases.PROBED.items()),
)
